"""The plugin in the process that runs tests: it measures, judges, and fails the test."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

import pytest

from pytest_opprof.fixture import MEASURERS
from pytest_opprof.marker import is_perf_test
from pytest_opprof.options import Settings
from pytest_opprof.replicas.launch import describe_interpreter, for_pairs
from pytest_opprof.replicas.pool import Pool
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.launcher import find_launch
from pytest_opprof.run.outcome import ATTRIBUTE

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer
    from pytest_opprof.run.session import WorkerSession

__tracebackhide__ = True

_FIRST_AFTER_S = 10
_EVERY_S = 20


class Progress:
    """Writes from a thread of its own, since one step may take minutes."""

    def __init__(self, *, quiet: bool) -> None:
        # Created while pytest's capture is off, so this copy leads to the terminal.
        self._fd = None if quiet else os.dup(2)
        self._phase = ""
        self._done: threading.Event | None = None
        self._thread: threading.Thread | None = None

    def say(self, phase: str) -> None:
        self._phase = phase

    def start(self, test: str) -> None:
        if self._fd is not None and self._thread is None:
            self._done = threading.Event()
            arguments = (self._fd, test, self._done)
            self._thread = threading.Thread(
                target=self._report, args=arguments, name="opprof progress", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None and self._done is not None:
            self._done.set()
            self._thread.join()
            self._thread = None

    def close(self) -> None:
        self.stop()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _report(self, fd: int, test: str, done: threading.Event) -> None:
        elapsed_s, wait_s = 0, _FIRST_AFTER_S
        while not done.wait(wait_s):
            lead = "" if elapsed_s else "\n"
            elapsed_s, wait_s = elapsed_s + wait_s, _EVERY_S
            line = f"{lead}opprof: {test}: {self._phase} ({elapsed_s} s)\n"
            try:
                os.write(fd, line.encode(errors="replace"))
            except OSError:
                return


class WorkerPlugin:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        baselines: Baselines,
        *,
        quiet: bool = False,
    ) -> None:
        self._config = config
        self._settings = settings
        self._baselines = baselines
        self._progress = Progress(quiet=quiet or config.get_verbosity() < -1)
        self._session: WorkerSession | None = None
        self._pool = Pool()
        config.stash[MEASURERS] = self._measurer_for

    @pytest.hookimpl(specname="pytest_sessionstart", tryfirst=True)
    def pytest_sessionstart_root(self) -> None:
        settings, config = self._settings, self._config
        has_workers = not hasattr(config, "workerinput") and getattr(config.option, "tx", None)
        compares_code = settings.baselines.is_dir() and not settings.stored_only
        times = settings.runs != 1 and not (settings.work_only or find_launch())
        likely = settings.paired or (times and (settings.update or compares_code))
        if likely and not (has_workers or config.option.collectonly):
            interpreter = describe_interpreter(config)
            self._pool.start_root_early(interpreter if settings.update else for_pairs(interpreter))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly and any(map(is_perf_test, session.items)):
            self._open_session(session)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if self._session is None:
            return (yield)
        with self._session.setting_up():
            return (yield)

    # Innermost, so that other plugins' wrappers see a verdict as the test's own failure.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            if self._session is None:
                yield
            else:
                with self._session.calling(item):
                    yield
        except BaseException as error:
            if self._session is not None:
                self._session.conclude(item, error)
            raise
        if self._session is not None:
            self._session.conclude(item, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # Teardown is reported once per attempt. The call is reported again for every subtest.
        if call.when == "teardown" and self._session and (outcome := self._session.finish_test()):
            setattr(report, ATTRIBUTE, outcome)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._session is not None:
            with closing(self._session):
                self._session = None

    def pytest_unconfigure(self) -> None:
        with closing(self._progress), closing(self._pool):
            self.pytest_sessionfinish()

    def _measurer_for(self, item: pytest.Item) -> Measurer:
        return self._open_session(item.session).measurer_for(item)

    def _open_session(self, session: pytest.Session) -> WorkerSession:
        if self._session is None:
            self._session = self._new_session(session)
        return self._session

    def _new_session(self, session: pytest.Session) -> WorkerSession:
        # Imports torch, which an xdist controller never needs.
        from pytest_opprof.run.session import WorkerSession

        return WorkerSession(session, self._settings, self._baselines, self._progress, self._pool)
