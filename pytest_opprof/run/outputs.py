"""The files of a run: JSON, Markdown, exported traces and the report."""

from __future__ import annotations

import errno
import os
import pkgutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import pytest

from pytest_opprof.baselines.folder import safe_name
from pytest_opprof.judge.result import Result
from pytest_opprof.oldcode.git import describe_origin, origin_facts
from pytest_opprof.options import SUMMARIES, Settings
from pytest_opprof.record.clock import Clock
from pytest_opprof.report.export import export_trace
from pytest_opprof.report.files import is_stream, write_whole
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.packing import unpack


class Spool:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[tuple[str, str | None], list[tuple[str, int, int]]] = {}

    def put(self, result: Result, traces: list[tuple[str, bytes]]) -> None:
        if self._file is None:
            # Unbuffered, so that a full disk shows here and not when the report is written.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - until close()
        places = self._places[result.test, result.name] = []
        for label, data in traces:
            offset = self._file.seek(0, os.SEEK_END)
            if self._file.write(data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            places.append((label, offset, len(data)))

    def traces(self, result: Result) -> list[tuple[str, Trace]]:
        traces = []
        for label, offset, size in self._places.get((result.test, result.name), ()):
            assert self._file is not None
            self._file.seek(offset)
            traces.append((label, unpack(self._file.read(size))))
        return traces

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


_NOT_ENDED = "it is still going, or was killed"
_SHARE_OF_TIME = 0.02  # for keeping the files up to date, which slows as they grow


def check_destinations(settings: Settings) -> None:
    """Refuses now what would otherwise fail after all the measuring."""
    folders = {"baselines": settings.baselines if settings.update else None}
    folders["export"] = settings.export
    files = {"report": settings.report, **settings.summaries}
    for flag, path in {**folders, **files}.items():
        if path is not None and (why := _unwritable(path, is_folder=flag in folders)):
            raise pytest.UsageError(
                f"cannot write {path}: {why}. Choose another place with --opprof-{flag}=PATH"
            )


class Outputs:
    """They are written when the run starts and as it goes, so that none is an earlier run's."""

    def __init__(self, settings: Settings, spool: Spool, rootdir: Path) -> None:
        self.errors: dict[Path, OSError] = {}
        self.has_report = False
        self._settings = settings
        self._spool = spool
        self._origin = describe_origin(rootdir)
        self._due_s = 0.0

    def begin(self, facts: Mapping[str, str]) -> None:
        self._write_summaries([], _NOT_ENDED, last=False)
        if self._settings.report.exists() and not is_stream(self._settings.report):
            self._write_report([], _NOT_ENDED, facts)

    def keep_up(self, results: Callable[[], list[Result]], *, urgent: bool) -> None:
        if urgent or Clock.real_s() >= self._due_s:
            began_s = Clock.real_s()
            self._write_summaries(results(), _NOT_ENDED, last=False)
            self._due_s = began_s + (Clock.real_s() - began_s) / _SHARE_OF_TIME

    def finish(
        self,
        results: list[Result],
        incomplete: str | None,
        facts: Mapping[str, str],
        failed_tests: Collection[str],
    ) -> None:
        self._write_summaries(results, incomplete, last=True)
        if (folder := self._settings.export) is not None:
            with self._writing(folder):
                for result in results:
                    for number, (label, trace) in enumerate(self._spool.traces(result)):
                        export_trace(folder, _export_name(result, label if number else ""), trace)
        if results or self._settings.report.exists():
            self._write_report(results, incomplete, facts, failed_tests)
            self.has_report = self._settings.report not in self.errors

    def _write_summaries(
        self, results: list[Result], incomplete: str | None, *, last: bool
    ) -> None:
        for name, path in self._settings.summaries.items():
            if last or not is_stream(path):
                to_bytes = pkgutil.resolve_name(SUMMARIES[name].writer)
                with self._writing(path):
                    write_whole(path, [to_bytes(results, incomplete, self._origin)])

    def _write_report(
        self,
        results: list[Result],
        incomplete: str | None,
        facts: Mapping[str, str],
        failed_tests: Collection[str] = (),
    ) -> None:
        from pytest_opprof.report.html import write_report

        facts = {**facts, **origin_facts(self._origin)}
        with self._writing(path := self._settings.report):
            write_report(
                path,
                results,
                self._spool.traces,
                facts,
                incomplete=incomplete,
                failed_tests=failed_tests,
            )

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """One failure does not stop the rest, and leaves no file that could pass for the result."""
        self.errors.pop(path, None)
        try:
            yield
        except OSError as error:
            self.errors[path] = error
            if not is_stream(path):
                with suppress(OSError):
                    path.unlink()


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
