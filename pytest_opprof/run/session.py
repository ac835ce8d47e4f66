"""What measuring needs for a whole run, and each test's way from measurer to verdict."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec
import pytest

from pytest_opprof.failing import fail
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.measurement import FigureUnavailable
from pytest_opprof.options import Settings, show_path
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import free_device_bytes, release_memory
from pytest_opprof.record.process_state import GarbageCollector
from pytest_opprof.record.torch_private.dynamo import backward_compiled_afresh, keep_records
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.replicas.lock import DeviceLock
from pytest_opprof.replicas.pool import Pool
from pytest_opprof.report.json import junit_properties
from pytest_opprof.report.message import failure_message
from pytest_opprof.run.base_branch import weigh_base
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.body import forget_stored_error, is_skip, measured_body, stored_error
from pytest_opprof.run.device_room import DeviceRoom, tear_down_early
from pytest_opprof.run.measurer import Measurer
from pytest_opprof.run.outcome import Outcome, stable_id
from pytest_opprof.run.pending import PendingVerdict
from pytest_opprof.run.reading import describe_own_error
from pytest_opprof.run.sampling import Sampler
from pytest_opprof.run.sweeping import ask_for_confirmation, judge_sweeps
from pytest_opprof.run.verdicts import Verdicts
from pytest_opprof.run.worker import Progress

__tracebackhide__ = True

_LEAST_TIMEOUT_S = 60
_FEWEST_TESTS_TO_PRELOAD = 10  # among so many, one is likely to make an optimizer


class WorkerSession:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        baselines: Baselines,
        progress: Progress,
        pool: Pool,
    ) -> None:
        self._config = session.config
        self._settings = settings
        self._baselines = baselines
        self._progress = progress
        self._lock = DeviceLock(self.say_waiting)
        self._pool = pool
        self._verdicts = Verdicts(session, settings, baselines, self._pool)
        self.code = self._verdicts.code
        if self._verdicts.tests >= _FEWEST_TESTS_TO_PRELOAD:
            pool.preload_compiler()
        if settings.headroom:
            from pytest_opprof.headroom.finder import HeadroomFinder

            self._headroom = HeadroomFinder(self._config, self.say)
        self._garbage = GarbageCollector()
        self.guard = ProfilerGuard()
        self._settings_of_torch = ExitStack()
        self._settings_of_torch.enter_context(backward_compiled_afresh())
        # What a replica may have to repeat before it reaches a test: imports and fixtures.
        self._preparation_s = Clock.process_ns() / 1e9
        self._call_began_ns = Clock.wall_ns()
        self._set_up_at_s = Clock.date_s()
        self._test = ""
        self._room = DeviceRoom()
        self._measurer: Measurer | None = None
        self._outcome: Outcome | None = None

    def close(self) -> None:
        try:
            self.finish_test()
            self._pool.close()
        finally:
            self.guard.close()
            self._settings_of_torch.close()

    def say(self, phase: str) -> None:
        self._progress.start(self._test)
        self._progress.say(phase)

    def say_waiting(self, phase: str) -> None:
        self.say(phase)

    def lock(self, name: str) -> None:
        self._pool.wait_for_roots()
        self._lock.hold([name], self._test)

    def measurer_for(self, item: pytest.Item) -> Measurer:
        if self._measurer is None:
            self._test = stable_id(item)
            self._measurer = self._new_measurer()
            self._measurer.began_s = self._set_up_at_s
        return self._measurer

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        self._garbage.collect_if_grown()  # pytest has only now let go of the last test's fixtures
        keep_records()
        began_ns, self._set_up_at_s = Clock.wall_ns(), Clock.date_s()
        try:
            yield
        finally:
            self._preparation_s += (Clock.wall_ns() - began_ns) / 1e9

    @contextmanager
    def calling(self, item: pytest.Item) -> Iterator[None]:
        self._call_began_ns = Clock.wall_ns()
        with measured_body(item, self.measurer_for):
            yield

    def conclude(self, item: pytest.Item, error: BaseException | None) -> None:
        """Judges what the test measured, and fails it if a verdict says so."""
        if (measurer := self._measurer) is None:
            return
        try:
            measurer.close()
            ending = error or stored_error(item)
            if is_skip(ending) and not isinstance(ending, FigureUnavailable):
                measurer.forget_unfinished()
            elif ending and not is_skip(ending):
                if isinstance(ending, Exception | pytest.fail.Exception):
                    self._judge(item, measurer, "the test failed before its verdict")
                return
            try:
                decisions = self._judge(item, measurer, unmeasured_reason=None)
            except Exception as fault:
                self._judge(item, measurer, unmeasured_reason=describe_own_error(fault))
                raise
        finally:
            self._release()
        if failures := [decision for decision in decisions if decision.result.fails]:
            assert self._outcome is not None
            self._outcome.store_despite_failure = all(decision.store for decision in failures)
            report = show_path(self._config, self._settings.report)
            update = self._verdicts.update_command(item)
            messages = [
                failure_message(decision.result, report, update)
                for decision in failures
                if not decision.result.folded
            ]
            forget_stored_error(item)  # a skip, which would take the failure's place
            fail("\n".join(messages))

    def finish_test(self) -> bytes | None:
        """The test's outcome, encoded, if it has one."""
        if self._measurer is not None:
            self._measurer.close()
        self._release()
        outcome, self._outcome, self._measurer = self._outcome, None, None
        return None if outcome is None else msgspec.msgpack.encode(outcome)

    def _new_measurer(self) -> Measurer:
        settings = self._settings
        return Measurer(self._test, self, settings.defaults, work_only=settings.work_only)

    def _release(self) -> None:
        self._pool.leave_device()
        self._lock.release()
        self._progress.stop()

    def _judge(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[Decision]:
        pending = self._verdicts.open(item, measurer, unmeasured_reason)
        if not pending:
            return []
        if unmeasured_reason is None:
            release_memory()
            names = {measurement.measured.lock_name for measurement in pending}
            self._lock.hold(names - {"cpu"} if self._settings.work_only else names, self._test)
            self._room = DeviceRoom(lambda: _give_up_fixtures(item), free_device_bytes)
            self._verdicts.attach_references(pending)
            self._gather_evidence(pending)
        decisions = [self._decide(measurement, pending) for measurement in pending]
        judge_sweeps(pending, decisions)
        if self._settings.headroom:
            for one, decision in zip(pending, decisions, strict=True):
                decision.result.headroom = self._headroom.find(one.measured, decision.result)
        entries = [
            self._verdicts.entry(item, *both) for both in zip(pending, decisions, strict=True)
        ]
        self._outcome = Outcome(self._test, pending[0].measured.record.environment.torch, entries)
        # Assigned, not appended to, because a rerun uses the same item.
        properties = [pair for decision in decisions for pair in junit_properties(decision.result)]
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not str(pair[0]).startswith("opprof_")),
            *properties,
        ]
        return decisions

    def _gather_evidence(self, pending: list[PendingVerdict]) -> None:
        self._sampler(pending).gather_evidence()
        if ask_for_confirmation(pending):
            self._sampler(pending).gather_evidence()

    def _decide(self, pending: PendingVerdict, others: list[PendingVerdict]) -> Decision:
        find_base = self._baselines.base
        return weigh_base(pending, pending.decide(), find_base, self._sampler(others))

    def _sampler(self, measurements: list[PendingVerdict]) -> Sampler:
        return Sampler(
            self._test,
            measurements,
            self._pool,
            self._verdicts.alone,
            self._verdicts.this_side,
            self._verdicts.launch_of,
            self._settings.defaults,
            self._timeout_s(),
            self.say,
            self._room,
        )

    def _timeout_s(self) -> float:
        call_s = (Clock.wall_ns() - self._call_began_ns) / 1e9
        return self._settings.replica_timeout_s or (
            _LEAST_TIMEOUT_S + 3 * self._preparation_s + 5 * call_s
        )


def _give_up_fixtures(item: pytest.Item) -> None:
    tear_down_early(item)
    release_memory()
