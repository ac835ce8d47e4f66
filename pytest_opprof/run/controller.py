"""The plugin that gathers outcomes and writes every file. Under xdist it runs in the controller."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from pytest_opprof.baselines.folder import Store
from pytest_opprof.judge.result import Result
from pytest_opprof.model.units import plural
from pytest_opprof.oldcode.against import check_other_side, warn_of_equal_sides
from pytest_opprof.oldcode.baseline_code import CodeFinder
from pytest_opprof.options import Settings, show_path
from pytest_opprof.report import headroom_text, terminal
from pytest_opprof.report.message import annotation
from pytest_opprof.report.wrapping import fit_to_width
from pytest_opprof.run.outcome import ATTRIBUTE, Outcome
from pytest_opprof.run.outputs import Outputs, Spool, check_destinations
from pytest_opprof.run.startup import leave_results_alone
from pytest_opprof.run.upkeep import CollectedTests, point_at_orphans, selection, update_baselines


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    pid = os.getpid()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends the run at once
        if os.getpid() != pid:  # a forked child, such as a worker that its pool terminates
            signal.raise_signal(signal.SIGTERM)
        raise KeyboardInterrupt("SIGTERM")

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is interrupt:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Controller:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        store: Store,
        finder: CodeFinder,
        collection: CollectedTests,
    ) -> None:
        self.machines: set[str] = set()
        self.devices: set[str] = set()
        self._config = config
        self._settings = settings
        self._store = store
        self._finder = finder
        self._results: dict[str, list[Result]] = {}
        self._torch_versions: set[str] = set()
        self._passed: dict[str, bool] = {}
        self._failed: Counter[str] = Counter()  # how many of each test's reports
        self._tests: dict[str, str] = {}  # a result's test by node id, to which xdist may add
        self._errors: list[str] = []
        self._collection = collection
        self._spool = Spool()
        self._outputs = Outputs(settings, self._spool, config.rootpath)
        self._incomplete: str | None = None
        self._up_to_date: set[str] = set()  # the tests whose baselines an update wrote or upheld
        self._lines: dict[str, int | None] = {}  # where each failed test starts
        check_destinations(settings)

    def pytest_sessionstart(self) -> None:
        if self._config.option.collectonly:
            return
        self._outputs.begin(self._facts())
        leave_results_alone(self._config)
        if self._settings.update:  # before the tests, since people go on editing while they run
            self._finder.keep_snapshot()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with interrupted_by_sigterm():  # a paired run builds the other side at the end of it
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with interrupted_by_sigterm():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid = report.nodeid
        if report.when not in ("setup", "call", "teardown"):
            self._incomplete = "a worker crashed"
        if report.when == "setup":  # a rerun starts afresh
            del self._failed[nodeid]
        if report.failed:
            self._failed[nodeid] += 1
        if report.when == "call":  # the test's own comes after its subtests'
            self._passed[nodeid] = report.passed
        if report.when == "teardown":
            passed = self._passed.pop(nodeid, False) and nodeid not in self._failed
            # Removed, because the terminal reporter keeps every report until the end.
            if data := report.__dict__.pop(ATTRIBUTE, None):
                outcome, line = msgspec.msgpack.decode(data, type=Outcome), report.location[1]
                self._tests[nodeid] = outcome.test
                if nodeid in self._failed:
                    self._lines[outcome.test] = None if line is None else line + 1
                else:
                    self._lines.pop(outcome.test, None)
                passed |= outcome.store_despite_failure and self._failed[nodeid] == 1
                self._accept(outcome, passed=passed)
                failed = any(entry.result.fails for entry in outcome.entries)
                self._outputs.keep_up(self._all_results, urgent=failed)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        settings, results = self._settings, self._all_results()
        self._incomplete = _why_cut_short(session) or self._incomplete
        if (collected := self._collection.collected) and not (settings.update or settings.paired):
            point_at_orphans(results, self._store, collected, self._config)
        failed_tests = [self._tests.get(nodeid, nodeid) for nodeid in self._failed]
        self._outputs.finish(results, self._incomplete, self._facts(), failed_tests)
        self._finder.tidy_cache()
        for path, error in self._outputs.errors.items():
            self._could_not_write(path, error)
        useless = (settings.strict and not results) or self._stored_nothing()
        if (self._errors or useless) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._config.option.collectonly:
            return
        write, results = terminalreporter.write_line, self._all_results()
        terminalreporter.section("opprof")
        if results:
            for line in terminal.table(results, verbose=self._config.get_verbosity() > 0):
                write(line.text, **({line.colour: True} if line.colour else {}))
            for text in headroom_text.terminal_lines(
                results, verbose=self._config.get_verbosity() > 0
            ):
                write(text)
            write(terminal.counts(results), bold=True)
            if compared := terminal.comparisons(results):
                write(compared)
            for warning in (*terminal.warnings(results), *self._warn_of_equal_sides()):
                write("\n".join(fit_to_width(f"WARNING: {warning}")), yellow=True)
        if not results:
            write("NOTHING WAS MEASURED: no perf test ran to its end", yellow=True, bold=True)
            if advice := self._advice_on_benchmarks():
                write(advice, yellow=True)
        elif self._stored_nothing():
            write("NOTHING WAS STORED", red=True, bold=True)
        elif terminal.nothing_compared(results):
            write("NOTHING WAS COMPARED", yellow=True, bold=True)
        if self._incomplete:
            write(f"INCOMPLETE: {self._incomplete}", yellow=True, bold=True)
        if any(result.stored for result in results):
            write(f"baselines written to: {show_path(self._config, self._settings.baselines)}")
        if self._outputs.has_report:
            write(f"report: {show_path(self._config, self._settings.report)}")
        for error in dict.fromkeys(self._errors):
            write(f"ERROR: {error}", red=True, bold=True)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            root = self._config.rootpath
            workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root)
            for result in results:
                if result.fails and not result.folded and result.test in self._lines:
                    write(annotation(result, self._lines[result.test], root, workspace))

    def pytest_unconfigure(self) -> None:
        self._spool.close()

    def _all_results(self) -> list[Result]:
        return terminal.worst_first(
            [result for results in self._results.values() for result in results]
        )

    def _advice_on_benchmarks(self) -> str | None:
        if not (collected := self._collection.collected) or not collected.benchmarks:
            return None
        if not self._settings.benchmarks:
            tests = plural(collected.benchmarks, "test uses", "tests use")
            return f"{tests} pytest-benchmark's fixture; add --opprof-benchmarks to measure those"
        from pytest_opprof.pytest_benchmark.flags import is_disabled

        if is_disabled(self._config):
            return "--benchmark-disable is set; add --benchmark-enable"
        return None

    def _warn_of_equal_sides(self) -> list[str]:
        if not self._settings.paired:
            return []
        side = check_other_side(self._config, self._settings)
        return warn_of_equal_sides(self._config, side, self._finder.project)

    def _stored_nothing(self) -> bool:
        return self._settings.update and bool(self._results) and not self._up_to_date

    def _accept(self, outcome: Outcome, *, passed: bool) -> None:
        self.machines.update(entry.machine for entry in outcome.entries)
        self.devices.update(entry.result.device for entry in outcome.entries if entry.result.work)
        self._torch_versions.add(outcome.torch)
        self._results[outcome.test] = [entry.result for entry in outcome.entries]
        with self._writing(Path(tempfile.gettempdir())):
            for entry in outcome.entries:
                self._spool.put(entry.result, entry.traces)
        if self._settings.update and passed:
            self._update(outcome)
        elif self._settings.update:
            for entry in outcome.entries:
                if entry.store:
                    entry.result.notes.append("not stored, because the test did not pass")

    def _update(self, outcome: Outcome) -> None:
        with self._writing(Path(self._store.show(outcome.entries[0].machine, outcome.test))):
            prune = self._settings.prune and not selection(self._config)
            update_baselines(self._store, outcome, self._finder.current, prune=prune)
            if any(entry.result.work for entry in outcome.entries):
                self._up_to_date.add(outcome.test)

    def _facts(self) -> dict[str, str]:
        settings = self._settings
        mode = ["update" if settings.update else "stored baselines"]
        if settings.paired:
            others = [Path(settings.against).name] if settings.against else []
            others += [f"{name} {version}" for name, version in settings.against_packages.items()]
            mode = [f"paired with {', '.join(others) or 'another interpreter'}"]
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
            self._could_not_write(path, error)

    def _could_not_write(self, path: Path, error: OSError) -> None:
        shown = show_path(self._config, path)
        self._errors.append(f"could not write {shown}: {error.strerror or error}")


def _why_cut_short(session: pytest.Session) -> str | None:
    if session.shouldfail or session.shouldstop:
        return "it stopped after a failure"
    codes = pytest.ExitCode
    ended = session.exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
    return None if ended else "it was interrupted, or its tests could not be collected"
