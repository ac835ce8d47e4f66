"""Gives every test the same outcome on all ranks, and the run the same exit status."""

from __future__ import annotations

import hashlib
import os
import signal
import sys
import threading
from collections.abc import Generator

import msgspec
import pytest

from pytest_opprof.marker import is_perf_test
from pytest_opprof.model.units import name_ranks, plural
from pytest_opprof.options import Settings
from pytest_opprof.run.body import forget_stored_error, is_skip, stored_error
from pytest_opprof.run.controller import interrupted_by_sigterm
from pytest_opprof.torchrun.control_group import ControlGroup
from pytest_opprof.torchrun.endings import (
    Ending,
    describe_ending,
    outweighs,
    raise_shared,
    sendable,
)
from pytest_opprof.torchrun.meetings import Job, Stage

__tracebackhide__ = True

_ENDS_THE_RUN = (KeyboardInterrupt, pytest.exit.Exception)


class RanksPlugin:
    def __init__(self, session: pytest.Session, settings: Settings, terminal_fd: int) -> None:
        self._session = session
        self._settings = settings
        self._terminal_fd = terminal_fd
        group = ControlGroup(self._say)
        self._watchdog = group.watchdog
        self._watchdog.most_silence_s = max(
            self._watchdog.most_silence_s, settings.replica_timeout_s or 0
        )
        self.job = Job(group, session, settings.replica_timeout_s)
        self._failure: Ending | None = None  # any that this rank has reported for this test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            with interrupted_by_sigterm():
                self._require_same_tests()
                return (yield)
        finally:
            # torchrun sends it as soon as any rank has exited, and this one has yet to report.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_around(self, item: pytest.Item) -> Generator[None]:
        self.job.begin_test()
        self._failure = None
        try:
            return (yield)
        except BaseException as error:
            self._end(item, error)  # there will be no call
            raise

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """After the skip marks and before the fixtures, which may have collectives."""
        if is_perf_test(item):
            self.job.meet("before the fixtures")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            if is_perf_test(item):
                self.job.meet("before the test")
            yield
        except BaseException as error:
            self._end(item, error)
            raise
        self._end(item, stored_error(item))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            text = sendable(report.longreprtext)
            self._failure = Ending("failed", f"in its {report.when}", text)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, _ENDS_THE_RUN):
                self._after_teardown(describe_ending(item, error))
            raise
        # A subtest fails without raising.
        if (shared := self._after_teardown(self._failure)) and not self._failure:
            raise_shared(shared)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:
            # torchrun sends a signal to the other ranks when one has died.
            self._watchdog.declare_dead_or(f"rank {self.job.group.rank} was interrupted")
        else:
            self._watchdog.declare_lost(f"rank {self.job.group.rank} stopped: {excinfo.value}")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._watchdog.declare_lost(
            f"on rank {self.job.group.rank}, pytest raised {excinfo.value!r}"
        )

    def pytest_unconfigure(self) -> None:
        """Only now has rank 0 written everything, and found out whether it could."""
        session = self._session
        self.job.begin_test()
        try:
            messages = self.job.meet("at the end of the run", session.exitstatus, Stage.EXITING)
            session.exitstatus = max(msgspec.json.decode(message.data) for message in messages)
        except pytest.fail.Exception as lost:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
            sys.stdout.flush()
            self._say(f"opprof: rank {self.job.group.rank} ends: {lost}")
        finally:
            sys.stdout.flush()
            self._watchdog.close()

    def _require_same_tests(self) -> None:
        session, settings = self._session, self._settings
        mode = settings.update, settings.work_only, settings.runs, session.config.option.maxfail
        tests = [(item.nodeid, is_perf_test(item)) for item in session.items]
        digest = hashlib.sha256(ascii((mode, tests, session.testsfailed)).encode()).hexdigest()
        errors = f" and {plural(session.testsfailed, 'error')}" if session.testsfailed else ""
        try:
            messages = self.job.meet(
                "after collecting", (digest, plural(len(tests), "test") + errors)
            )
        except pytest.fail.Exception as lost:
            raise session.Interrupted(str(lost)) from None
        first, *_ = said = [msgspec.json.decode(message.data) for message in messages]
        if others := [rank for rank, one in enumerate(said) if one != first]:
            raise pytest.UsageError(
                f"{name_ranks(others)} collected {said[others[0]][1]}, and rank 0 {first[1]}. All "
                "ranks must run the same tests in the same order, with the same flags: keep the "
                "rank out of ids and imports, and give a plugin that shuffles tests a fixed seed"
            )

    def _end(self, item: pytest.Item, error: BaseException | None) -> None:
        """Raises if another rank's outcome is worse."""
        if isinstance(error, _ENDS_THE_RUN):
            return
        ending = describe_ending(item, error)
        if is_skip(error) and not is_perf_test(item):
            ending = None  # a plain test may be meant for some of the ranks
        shared = self.job.end("at the end of the test", Stage.ENDED, ending)
        if shared and outweighs(shared, error):
            forget_stored_error(item)
            raise_shared(shared)

    def _after_teardown(self, ending: Ending | None) -> BaseException | None:
        if self._watchdog.lost:  # the test has said so
            self._session.shouldstop = "the ranks cannot go on together"
            return None
        self.job.in_steps = False
        return self.job.end("after the teardown", Stage.TORN_DOWN, ending)

    def _say(self, line: str) -> None:
        os.write(self._terminal_fd, f"{line}\n".encode(errors="replace"))
