"""What measuring needs for a whole run, and each test's way from measurer to verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import pytest

from pytest_opprof.judge.evidence import DEFAULT_RUNS, Rules
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.model.timing import probe_us
from pytest_opprof.record.devices import release_memory
from pytest_opprof.record.explain.code import UserCode
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.recorder import empty_recording
from pytest_opprof.record.timing.clock import Clock
from pytest_opprof.record.timing.lulls import Lulls
from pytest_opprof.report.json import junit_properties
from pytest_opprof.report.message import failure_message, update_command
from pytest_opprof.runner.api.body import body_failed, measured_body
from pytest_opprof.runner.api.measurement import FigureUnavailable
from pytest_opprof.runner.config.marker import Options, is_perf_test, options_for
from pytest_opprof.runner.config.settings import Settings, show_path
from pytest_opprof.runner.failing import fail
from pytest_opprof.runner.ids import stable_id
from pytest_opprof.runner.outcome import Entry, Outcome
from pytest_opprof.runner.reference.launch import describe_other_launch
from pytest_opprof.runner.reference.sampling import OTHER_SIDE, compare_sides
from pytest_opprof.runner.replicas.capacity import default_runs, laps
from pytest_opprof.runner.replicas.launch import describe_launch
from pytest_opprof.runner.replicas.pool import Pool
from pytest_opprof.runner.worker.lock import DeviceLock
from pytest_opprof.runner.worker.measured import Measured, describe_own_error, from_recording
from pytest_opprof.runner.worker.measurer import Measurer
from pytest_opprof.runner.worker.progress import Progress
from pytest_opprof.runner.worker.sampling import (
    BRIEF_PATIENCE_S,
    PATIENCE_S,
    THIS_SIDE,
    PendingVerdict,
    attach_baseline,
    settle,
)
from pytest_opprof.store.folder import WORK_ONLY_FOLDER, Stored
from pytest_opprof.store.machine import machine_key

__tracebackhide__ = True

_LEAST_TIMEOUT_S = 60


class WorkerSession:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        load: Callable[[str], dict[str, Stored]],
        progress: Progress,
    ) -> None:
        self.say = progress.say
        self._config = session.config
        self._settings = settings
        self._load = load
        self._progress = progress
        self._lock = DeviceLock(progress.say)
        items = list(filter(is_perf_test, session.items)) or session.items
        self._tests = len(items)
        self._pool = Pool()
        launch = self._pool.launches[THIS_SIDE] = describe_launch(self._config, settings, items)
        if settings.paired:
            other = describe_other_launch(self._config, settings, launch, self._pool.folder)
            self._pool.launches[OTHER_SIDE] = other
        self.guard = ProfilerGuard()
        # A paired verdict does not rest on this process's sample.
        patience_s = PATIENCE_S if settings.update else BRIEF_PATIENCE_S
        self.lulls = Lulls(0 if settings.paired else patience_s)
        self.code = UserCode(self._config.rootpath)
        # What a replica may have to repeat before it reaches a test: imports and fixtures.
        self._preparation_s = Clock.process_ns() / 1e9
        self._call_began_ns = Clock.wall_ns()
        self._test = ""
        self._measurer: Measurer | None = None
        self._outcome: Outcome | None = None

    def close(self) -> None:
        try:
            self.finish_test()
            self._pool.close()
        finally:
            self.guard.close()

    def lock(self, name: str) -> None:
        self._progress.start(self._test)
        self._lock.hold([name])

    def measurer_for(self, item: pytest.Item) -> Measurer:
        if self._measurer is None:
            settings = self._settings
            self._test = stable_id(item)
            self._measurer = Measurer(
                self._test, self, settings.defaults, work_only=settings.work_only
            )
        return self._measurer

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        began_ns = Clock.wall_ns()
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
            if body_failed(item) or (error and not isinstance(error, FigureUnavailable)):
                if isinstance(error, Exception | pytest.fail.Exception):
                    self._judge(
                        item, measurer, unmeasured_reason="the test failed before its verdict"
                    )
                return
            try:
                decisions = self._judge(item, measurer, unmeasured_reason=None)
            except Exception as fault:
                self._judge(item, measurer, unmeasured_reason=describe_own_error(fault))
                raise
        finally:
            self._release()
        if failures := [decision for decision in decisions if decision.result.fails]:
            report = show_path(self._config, self._settings.report)
            update = self._update_command(item)
            messages = [failure_message(one.result, report, update) for one in failures]
            fail("\n".join(messages))

    def finish_test(self) -> bytes | None:
        """The test's outcome, encoded, if it has one."""
        if self._measurer is not None:
            self._measurer.close()
        self._release()
        outcome, self._outcome, self._measurer = self._outcome, None, None
        return None if outcome is None else msgspec.msgpack.encode(outcome)

    def _release(self) -> None:
        self._lock.release()
        self._progress.stop()

    def _judge(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[Decision]:
        cases = self._open_cases(item, measurer, unmeasured_reason)
        if not cases:
            return []
        environments = [case.take.record.environment for case in cases]
        environment = max(environments, key=lambda one: one.device_model)
        machine = self._settings.machine or (
            WORK_ONLY_FOLDER if self._settings.work_only else machine_key(environment)
        )
        if unmeasured_reason is None:
            release_memory()
            self._lock.hold(case.take.lock_name for case in cases)
            if self._settings.paired:
                compare_sides(cases, self._pool, self._timeout_s(), self.say)
            else:
                stored = self._load(self._test)
                for case in cases:
                    attach_baseline(case, stored, machine)
        for case in cases:
            baseline = case.evidence.baseline
            known_us = map(probe_us, baseline.samples if baseline else ())
            self.lulls.best_us = min([self.lulls.best_us, *filter(None, known_us)])
            case.best_probe_us = self.lulls.best_us if self.lulls.best_us < math.inf else None
        decisions = settle(cases, self._pool, self._timeout_s(), self.say)

        entries = []
        update = self._update_command(item)
        for case, decision in zip(cases, decisions, strict=True):
            if decision.result.verdict == "improved" and update:
                decision.result.notes.append(f"to guard the gain: {update}")
            record = case.evidence.record if self._settings.update else None
            sides = {THIS_SIDE if self._settings.paired else "this run": case.take}
            sides |= {OTHER_SIDE: case.other_take} if case.other_take else {}
            traces = [(label, take.trace) for label, take in sides.items() if take.trace]
            entries.append(Entry(decision.result, record, decision.store, traces))
        self._outcome = Outcome(self._test, machine, environment.torch, entries)
        # Assigned, not appended to, because a rerun uses the same item.
        properties = [pair for one in decisions for pair in junit_properties(one.result)]
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not str(pair[0]).startswith("opprof_")),
            *properties,
        ]
        return decisions

    def _open_cases(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[PendingVerdict]:
        takes, options = dict(measurer.measured), dict(measurer.options)
        if not takes and not unmeasured_reason and not measurer.opted_out and is_perf_test(item):
            options[None] = options_for(item, measurer.defaults)
            recording = empty_recording(
                "the test asked for the opprof fixture and measured nothing"
            )
            work_only = self._settings.work_only
            takes[None] = from_recording(None, options[None].plan, recording, work_only=work_only)
        cases = [self._open_case(takes[name], options[name]) for name in takes]
        for case in cases:
            case.evidence.unmeasured_reason = unmeasured_reason or case.evidence.unmeasured_reason
        return cases

    def _open_case(self, take: Measured, options: Options) -> PendingVerdict:
        settings = self._settings
        given_runs = options.runs or settings.runs
        runs = given_runs or (DEFAULT_RUNS if settings.paired else default_runs(take))
        rules = Rules(
            budgets=options.budgets,
            tolerances=options.tolerances,
            runs=runs,
            laps=0 if settings.paired else laps(take, runs),
            tests=self._tests,
            update=settings.update,
            strict=settings.strict,
        )
        case = PendingVerdict.open(self._test, take, rules)
        case.thrifty = not (given_runs or settings.update)
        return case

    def _timeout_s(self) -> float:
        call_s = (Clock.wall_ns() - self._call_began_ns) / 1e9
        return self._settings.replica_timeout_s or (
            _LEAST_TIMEOUT_S + 3 * self._preparation_s + 5 * call_s
        )

    def _update_command(self, item: pytest.Item) -> str | None:
        if self._settings.update or self._settings.paired:
            return None
        path = show_path(self._config, item.path)
        return update_command(
            self._settings.update_flags, [f"{path}::{self._test.partition('::')[2]}"]
        )
