"""What measuring needs for a whole run, and each test's way from measurer to verdict."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence, Failure, Rules
from pytest_opprof.judge.verdict import Decision, decide
from pytest_opprof.model.timing import Pair
from pytest_opprof.record.devices import release_memory
from pytest_opprof.record.explain.code import UserCode
from pytest_opprof.record.garbage import GarbageCollector
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.recorder import empty_recording
from pytest_opprof.record.timing.clock import Clock
from pytest_opprof.report.json import junit_properties
from pytest_opprof.report.message import failure_message, update_command
from pytest_opprof.runner.api.body import forget_stored_error, is_skip, measured_body, stored_error
from pytest_opprof.runner.api.measurement import FigureUnavailable
from pytest_opprof.runner.config.marker import Options, is_perf_test, options_for
from pytest_opprof.runner.config.settings import Settings, show_path
from pytest_opprof.runner.controller.baseline_server import Baselines
from pytest_opprof.runner.failing import fail
from pytest_opprof.runner.ids import stable_id
from pytest_opprof.runner.outcome import Entry, Outcome
from pytest_opprof.runner.reference.edits import find_edits
from pytest_opprof.runner.reference.installed import find_copies, stale_copy_notes
from pytest_opprof.runner.reference.old_sides import OldSides
from pytest_opprof.runner.replicas.launch import describe_launch, for_pairs
from pytest_opprof.runner.replicas.memory import process_bytes
from pytest_opprof.runner.replicas.pool import ALONE, THIS_SIDE, Pool
from pytest_opprof.runner.worker.baselines import attach_baseline
from pytest_opprof.runner.worker.lock import DeviceLock
from pytest_opprof.runner.worker.measured import Measured, describe_own_error, from_recording
from pytest_opprof.runner.worker.measurer import Measurer
from pytest_opprof.runner.worker.packages import Packages
from pytest_opprof.runner.worker.pending import PendingVerdict
from pytest_opprof.runner.worker.progress import Progress
from pytest_opprof.runner.worker.sampling import Sampler, gather_evidence
from pytest_opprof.store.folder import WORK_ONLY_FOLDER
from pytest_opprof.store.machine import machine_key

__tracebackhide__ = True

_LEAST_TIMEOUT_S = 60


class WorkerSession:
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        baselines: Baselines,
        progress: Progress,
    ) -> None:
        self._config = session.config
        self._settings = settings
        self._baselines = baselines
        self._progress = progress
        self._lock = DeviceLock(self.say)
        items = list(filter(is_perf_test, session.items)) or session.items
        self._tests = len(items)
        self._pool = Pool()
        launch = describe_launch(self._config, settings, items)
        self._pool.launches |= {ALONE: launch, THIS_SIDE: for_pairs(launch)}
        project = baselines.project()
        if project and not self._config.rootpath.resolve().is_relative_to(project.root):
            project = None  # this worker is on another host
        root = Path(project.root if project else self._config.rootpath)
        self._copies = find_copies(root, project.files if project else (), sys.path)
        self._packages = Packages(copy.path for copy in self._copies)
        self._old_sides = OldSides(self._config, self._pool, project, self._copies)
        self._other_side = self._old_sides.for_paired_run(settings) if settings.paired else None
        self._garbage = GarbageCollector()
        self.guard = ProfilerGuard()
        sources = {copy.path: root / copy.source for copy in self._copies}
        self.code = UserCode(self._config.rootpath, sources)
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

    def say(self, phase: str) -> None:
        self._progress.start(self._test)
        self._progress.say(phase)

    def lock(self, name: str) -> None:
        self._lock.hold([name], self._test)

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
        self._garbage.collect_if_grown()  # pytest has only now let go of the last test's fixtures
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
            self._outcome.store_despite_failure = all(one.store for one in failures)
            report = show_path(self._config, self._settings.report)
            update = self._update_command(item)
            messages = [failure_message(one.result, report, update) for one in failures]
            forget_stored_error(item)  # a skip, which would take the failure's place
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
        pending = self._open_verdicts(item, measurer, unmeasured_reason)
        if not pending:
            return []
        if unmeasured_reason is None:
            release_memory()
            names = {one.measured.lock_name for one in pending}
            self._lock.hold(names - {"cpu"} if self._settings.work_only else names, self._test)
            self._attach_references(pending)
            self._pool.process_bytes = process_bytes(one.measured.record.work for one in pending)
            sampler = Sampler(self._test, pending, self._pool, self._timeout_s(), self.say)
            gather_evidence(pending, sampler)
        decisions = list(map(_decide, pending))
        entries = [self._entry(item, *both) for both in zip(pending, decisions, strict=True)]
        self._outcome = Outcome(self._test, pending[0].measured.record.environment.torch, entries)
        # Assigned, not appended to, because a rerun uses the same item.
        properties = [pair for one in decisions for pair in junit_properties(one.result)]
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not str(pair[0]).startswith("opprof_")),
            *properties,
        ]
        return decisions

    def _open_verdicts(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[PendingVerdict]:
        measured, options = dict(measurer.measured), dict(measurer.options)
        if not (measured or unmeasured_reason or measurer.opted_out) and is_perf_test(item):
            options[None] = options_for(item, measurer.defaults)
            recording = empty_recording(
                "the test asked for the opprof fixture and measured nothing"
            )
            work_only = self._settings.work_only
            measured[None] = from_recording(
                None, options[None].plan, recording, work_only=work_only
            )
        return [self._open(measured[name], options[name], unmeasured_reason) for name in measured]

    def _open(
        self, measured: Measured, options: Options, unmeasured_reason: str | None
    ) -> PendingVerdict:
        settings, record = self._settings, measured.record
        rules = Rules(
            budgets=options.budgets,
            tolerances=options.tolerances,
            runs=options.runs or settings.runs,
            tests=self._tests,
            update=settings.update,
            strict=settings.strict,
        )
        environment = replace(record.environment, packages=self._packages.behind(measured.files))
        evidence = Evidence(
            test=self._test,
            record=replace(record, environment=environment),
            unmeasured_reason=unmeasured_reason or measured.unmeasured_reason,
            notes=[*measured.notes, *stale_copy_notes(self._copies, measured.files)],
            from_files=measured.from_file,
        )
        if measured.reference:
            evidence.speedups.append(Pair(record.samples[0], measured.reference))
        if measured.input_error:
            evidence.failures.append(Failure("input", measured.input_error, fails=True))
        return PendingVerdict(measured, evidence, rules)

    def _attach_references(self, pending: list[PendingVerdict]) -> None:
        if side := self._other_side:
            for one in pending:
                one.evidence.old_side, one.prepare_old_side = "ref", lambda: side
            return
        stored = self._baselines.load(self._test)
        for one in pending:
            machine = self._machine(one)
            attach_baseline(one, stored, machine, self._settings, self._baselines, self._old_sides)

    def _machine(self, pending: PendingVerdict) -> str:
        """Each measurement's own, so that one on another device does not move the rest."""
        settings, environment = self._settings, pending.measured.record.environment
        return settings.machine or (
            WORK_ONLY_FOLDER if settings.work_only else machine_key(environment)
        )

    def _entry(self, item: pytest.Item, pending: PendingVerdict, decision: Decision) -> Entry:
        result = decision.result
        if result.verdict == "improved" and (update := self._update_command(item)):
            result.notes.append(f"to guard the gain: {update}")
        paired, old = self._settings.paired, pending.old_measured
        traces = [("this side" if paired else "this run", pending.measured.trace)]
        # A second timeline for every passing test would double the report.
        if old and (paired or result.verdict != "unchanged"):
            traces.append(("the other side" if paired else "the baseline's code", old.trace))
        record = (decision.store or pending.evidence.record) if self._settings.update else None
        store = decision.store is not None
        return Entry(result, self._machine(pending), record, store, [t for t in traces if t[1]])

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


def _decide(pending: PendingVerdict) -> Decision:
    decision, old = decide(pending.evidence, pending.rules), pending.old_measured
    if decision.result.verdict != "regressed" or old is None:
        return decision
    # Only now, since parsing both sides of a large library takes seconds.
    pending.evidence.edits = find_edits(old.definitions, pending.measured.definitions)
    return decide(pending.evidence, pending.rules)
