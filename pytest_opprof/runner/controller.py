"""The plugin that gathers outcomes and writes every file. Under xdist it runs in the controller."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec
import pytest

from pytest_opprof.judge.result import Result
from pytest_opprof.report import terminal
from pytest_opprof.report.export import export_trace
from pytest_opprof.report.json import to_json
from pytest_opprof.runner.outcome import ATTRIBUTE, Outcome
from pytest_opprof.runner.settings import Settings, show_path
from pytest_opprof.store.folder import Store, Stored
from pytest_opprof.store.matching import merge
from pytest_opprof.store.names import safe_name
from pytest_opprof.trace.model import Trace
from pytest_opprof.trace.packing import unpack

_Key = tuple[str, str | None]


class Controller:
    def __init__(self, config: pytest.Config, settings: Settings, store: Store) -> None:
        self.machines: set[str] = set()
        self._config = config
        self._settings = settings
        self._store = store
        self._results: dict[str, list[Result]] = {}
        self._torch_versions: set[str] = set()
        self._passed: dict[str, bool] = {}
        self._failed: set[str] = set()
        self._errors: list[str] = []
        self._wrote_report = False
        # Traces wait on disk, so that memory does not grow with them.
        self._spool: IO[bytes] | None = None
        self._spooled: dict[_Key, list[tuple[str, int, int]]] = {}
        self._check_destinations()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid = report.nodeid
        if report.when == "setup":  # a rerun starts afresh
            self._failed.discard(nodeid)
        if report.failed:
            self._failed.add(nodeid)
        if report.when == "call":  # the test's own comes after its subtests'
            self._passed[nodeid] = report.passed
        if report.when == "teardown":
            passed = self._passed.pop(nodeid, False) and nodeid not in self._failed
            # Removed, because the terminal reporter keeps every report until the end.
            if data := report.__dict__.pop(ATTRIBUTE, None):
                self._accept(msgspec.msgpack.decode(data, type=Outcome), passed=passed)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        settings, results = self._settings, self._all_results()
        if settings.json is not None:
            with self._writing(settings.json):
                settings.json.parent.mkdir(parents=True, exist_ok=True)
                settings.json.write_bytes(to_json(results))
        if settings.export is not None:
            with self._writing(settings.export):
                self._export(settings.export, results)
        # With no results, only to replace an earlier report, which would pass for this run's.
        if results or settings.report.exists():
            from pytest_opprof.report.html import write_report

            with self._writing(settings.report):
                write_report(settings.report, results, self._traces, self._facts())
                self._wrote_report = True
        if self._errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._config.option.collectonly:
            return
        write, results = terminalreporter.write_line, self._all_results()
        terminalreporter.section("opprof")
        if results:
            for line in terminal.table(results, verbose=self._config.get_verbosity() > 0):
                write(line.text, **({line.colour: True} if line.colour else {}))
            write(terminal.counts(results), bold=True)
        if not results:
            write("NOTHING WAS MEASURED: no perf test ran to its end", yellow=True, bold=True)
        elif terminal.nothing_compared(results):
            what = "STORED" if self._settings.update else "COMPARED"
            write(f"NOTHING WAS {what}", yellow=True, bold=True)
        if any(result.stored for result in results):
            write(f"baselines: {show_path(self._config, self._settings.baselines)}")
        if self._wrote_report:
            write(f"report: {show_path(self._config, self._settings.report)}")
        for error in self._errors:
            write(f"ERROR: {error}", red=True, bold=True)

    def pytest_unconfigure(self) -> None:
        if self._spool is not None:
            self._spool.close()

    def _all_results(self) -> list[Result]:
        return terminal.worst_first([one for results in self._results.values() for one in results])

    def _accept(self, outcome: Outcome, *, passed: bool) -> None:
        self.machines.add(outcome.machine)
        self._torch_versions.add(outcome.torch)
        self._results[outcome.test] = [entry.result for entry in outcome.entries]
        with self._writing(Path(tempfile.gettempdir())):
            for entry in outcome.entries:
                places = [(label, *self._set_aside(data)) for label, data in entry.traces]
                self._spooled[outcome.test, entry.result.name] = places
        if self._settings.update and passed:
            self._update(outcome)
        elif self._settings.update:
            for entry in outcome.entries:
                if entry.store:
                    entry.result.notes.append("not stored, because the test did not pass")

    def _update(self, outcome: Outcome) -> None:
        fresh = [entry for entry in outcome.entries if entry.store]
        # Where a measurement went wrong, the test may not have reached all the others.
        measured = [entry.record for entry in outcome.entries if entry.record and entry.result.work]
        prune = self._settings.prune and len(measured) == len(outcome.entries)
        with self._writing(Path(self._store.show(outcome.machine, outcome.test))):
            old = self._store.load(outcome.test).get(outcome.machine, Stored()).records
            records = merge(old, [e.record for e in fresh if e.record], measured * prune)
            if fresh or len(records) != len(old):
                self._store.save(outcome.machine, outcome.test, records)
            for entry in fresh:
                entry.result.stored = True

    def _set_aside(self, data: bytes) -> tuple[int, int]:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - closed at unconfigure
        offset = self._spool.seek(0, os.SEEK_END)
        return offset, self._spool.write(data)

    def _traces(self, result: Result) -> list[tuple[str, Trace]]:
        traces = []
        for label, offset, size in self._spooled.get((result.test, result.name), ()):
            assert self._spool is not None
            self._spool.seek(offset)
            traces.append((label, unpack(self._spool.read(size))))
        return traces

    def _export(self, folder: Path, results: list[Result]) -> None:
        for result in results:
            for number, (label, trace) in enumerate(self._traces(result)):
                export_trace(folder, _export_name(result, label if number else ""), trace)

    def _facts(self) -> dict[str, str]:
        settings = self._settings
        mode = ["update" if settings.update else "stored baselines"]
        if settings.paired:
            mode = [f"paired with {Path(settings.against or 'another interpreter').name}"]
        mode += ["work only"] * settings.work_only + ["strict"] * settings.strict
        return {
            "mode": ", ".join(mode),
            "machine": ", ".join(sorted(self.machines)),
            "torch": ", ".join(sorted(self._torch_versions)),
        }

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shown = show_path(self._config, path)
            self._errors.append(f"could not write {shown}: {error.strerror or error}")

    def _check_destinations(self) -> None:
        """Refuses now what would otherwise fail after all the measuring."""
        settings = self._settings
        folders = {"baselines": settings.baselines if settings.update else None}
        folders["export"] = settings.export
        for flag, path in {**folders, "report": settings.report, "json": settings.json}.items():
            if path is not None and (why := _unwritable(path, is_folder=flag in folders)):
                raise pytest.UsageError(
                    f"cannot write {path}: {why}. Choose another place with --opprof-{flag}=PATH"
                )


def _export_name(result: Result, side: str) -> str:
    # The test's name leads, since a long id is cut at the end.
    file, _, name = result.test.partition("::")
    return safe_name(" ".join(filter(None, (name, result.name, side, file))))


def _unwritable(path: Path, *, is_folder: bool) -> str | None:
    existing = next(one for one in (path, *path.parents) if os.path.exists(one))
    if existing == path and not is_folder:
        if path.is_dir():
            return "it is a folder"
    elif not existing.is_dir():
        return f"{existing} is a file, not a folder"
    return None if os.access(existing, os.W_OK) else f"no permission to write to {existing}"
