"""Every rank measures in step with the others, and sends its share to rank 0, which judges."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from statistics import median

import msgspec
import pytest
from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.judge.evidence import Failure, Sample
from pytest_opprof.judge.limits import most_processes
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.marker import Options
from pytest_opprof.model.record import RankWork
from pytest_opprof.model.timing import Pair, Timing
from pytest_opprof.model.units import name_ranks
from pytest_opprof.options import Settings
from pytest_opprof.record.passes import Host
from pytest_opprof.record.plan import TIME
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.replicas.pool import Pool
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.body import forget_stored_error, stored_error
from pytest_opprof.run.measured import Measured
from pytest_opprof.run.measurer import Measurer
from pytest_opprof.run.pending import PendingVerdict
from pytest_opprof.run.session import WorkerSession
from pytest_opprof.run.worker import Progress
from pytest_opprof.torchrun.endings import describe_ending, outweighs, raise_shared, shared_ending
from pytest_opprof.torchrun.lockstep import Lockstep, Vote
from pytest_opprof.torchrun.meetings import Job, Stage
from pytest_opprof.torchrun.rank_verdict import decide_for_ranks, equal_ranks_once

__tracebackhide__ = True


class RankMeasurer(Measurer):
    def __init__(self, test: str, host: Host, settings: Settings, job: Job) -> None:
        super().__init__(test, host, settings.defaults, work_only=settings.work_only)
        #: Further timings of each measurement. The last may have failed.
        self.repeats: dict[str | None, list[Measured]] = {}
        self._settings = settings
        self._job = job

    def measure(
        self, name: str | None, options: Options, steppers: Sequence[Stepper]
    ) -> Steps[None]:
        plan = options.plan
        runs = most_processes(options.runs or self._settings.runs, update=self._settings.update)
        # Timing goes the same way on all ranks only if these are equal.
        alike = f"max_steps={plan.max_steps}, cold_cache={plan.cold_cache}, runs={runs}"
        what = f"{'speedup' if steppers[1:] else 'measurement'}{f' {name!r}' if name else ''}"
        messages = self._job.meet(f"before the {what} ({alike})", steppers[0].back_to_back)
        back_to_back = all(msgspec.json.decode(message.data) for message in messages)
        self._ranks = ranks = Lockstep(self._vote, steppers, back_to_back=back_to_back)
        self._job.in_steps = True
        repeats = self.repeats[name] = []
        try:
            yield from super().measure(name, options, ranks.steppers)
            last = self.measured[name]
            while len(repeats) < runs - 1 and not ranks.highest(not _has_time(last))[0]:
                last = yield from self._repeat(name, options, ranks.steppers)
                repeats.append(last)
        finally:
            if measured := self.measured.get(name):
                record = measured.record
                record.conditions = replace(record.conditions, ranks=self._job.group.size)
        self._job.in_steps = False

    def _repeat(
        self, name: str | None, options: Options, steppers: Sequence[Stepper]
    ) -> Steps[Measured]:
        """Timing alone, as a replica would do it."""
        first = self.measured[name]
        plan = options.plan.again_on(first.record.conditions.device)
        try:
            yield from self._record(name, dataclasses.replace(options, plan=plan), TIME, steppers)
            return replace(self.measured[name], trace=b"")
        finally:
            self.measured[name] = first

    def _vote(self, point: str, vote: Vote) -> list[Vote]:
        return [
            msgspec.json.decode(message.data, type=Vote) for message in self._job.meet(point, vote)
        ]


def _has_time(measured: Measured) -> bool:
    return bool(measured.record.samples) and not measured.unmeasured_reason


_TOO_FEW_STEPS = (
    "the steps ended before the timing could be repeated; raise max_steps, and do not break"
)


class Share(Struct):
    """One rank's part of a measurement."""

    first: Measured
    repeats: list[Measured]


def add_ranks(pending: PendingVerdict, by_rank: Sequence[Sequence[Share]]) -> None:
    evidence = pending.evidence
    if evidence.from_files:  # rank 0's trace alone, which nothing can confirm
        evidence.same_file = True
    if evidence.from_files or evidence.unmeasured_reason or evidence.failures:
        return
    evidence.compile_failure = "under torchrun no further process can be started"
    shares = []
    for rank, all_shares in enumerate(by_rank):
        share = next((s for s in all_shares if s.first.record.name == evidence.record.name), None)
        if share and share.first.input_error:
            reason = f"on rank {rank}, {share.first.input_error}"
            evidence.failures.append(Failure("input", reason, fails=True))
            return
        if share is None or share.first.unmeasured_reason:
            why = share.first.unmeasured_reason if share else "it was not measured"
            evidence.unmeasured_reason = f"on rank {rank}, {why}"
            return
        shares.append(share)
    firsts = [share.first for share in shares]
    others = [
        RankWork([rank], measured.record.work) for rank, measured in enumerate(firsts) if rank
    ]
    evidence.record = replace(evidence.record, other_ranks=others)
    evidence.notes += _further_notes(firsts)
    if evidence.record.samples:
        evidence.record.samples = [_slowest(firsts)]
        _add_repeats(pending, shares)


def _add_repeats(pending: PendingVerdict, shares: Sequence[Share]) -> None:
    for repeat in zip(*(share.repeats for share in shares), strict=False):
        if why := next(filter(None, (one.unmeasured_reason for one in repeat)), None):
            failure = _TOO_FEW_STEPS if any(rank.too_few_steps for rank in repeat) else why
            pending.evidence.failures.append(Failure("this side", failure))
            return
        timing, reference = replace(_slowest(repeat), first_call_us=None), repeat[0].reference
        speedup = Pair(timing, reference) if reference else None
        pending.evidence = pending.evidence.add(Sample(alone=timing, speedup=speedup))
    wanted = most_processes(pending.rules.runs, update=pending.rules.update)
    if len(pending.evidence.record.samples) < wanted:
        pending.evidence.failures.append(Failure("this side", _TOO_FEW_STEPS))


def _slowest(ranks: Sequence[Measured]) -> Timing:
    """The rounds are the slowest rank's already."""
    samples = [measured.record.samples[0] for measured in ranks]
    device_us = max(
        (sample.device_us for sample in samples), key=lambda times: median(times or [0])
    )
    first_call_us = max(sample.first_call_us or 0 for sample in samples) or None
    parts_us = {
        metric: max((sample.parts_us.get(metric, own) for sample in samples), key=median)
        for metric, own in samples[0].parts_us.items()
    }
    return replace(samples[0], device_us=device_us, first_call_us=first_call_us, parts_us=parts_us)


def _further_notes(ranks: Sequence[Measured]) -> list[str]:
    who: dict[str, list[int]] = {}
    for rank, measured in enumerate(ranks):
        for note in measured.notes:
            who.setdefault(note, []).append(rank)
    return [f"on {name_ranks(found)}, {note}" for note, found in who.items() if found[0]]


class RankSession(WorkerSession):
    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        baselines: Baselines,
        progress: Progress,
        pool: Pool,
        job: Job,
    ) -> None:
        super().__init__(session, settings, baselines, progress, pool)
        self._job = job
        self._shares: list[list[Share]] = []  # by rank

    def say_waiting(self, phase: str) -> None:
        super().say_waiting(phase)
        self._job.group.ask_for_patience()  # another run may hold the lock for long

    def lock(self, name: str) -> None:
        """For the whole job, or its ranks would wait for each other."""
        if self._job.group.rank == 0:
            super().lock(name)

    def conclude(self, item: pytest.Item, error: BaseException | None) -> None:
        """The other ranks hear of the verdict as they do of any failure on rank 0."""
        if not isinstance(measurer := self._measurer, RankMeasurer):
            return
        measurer.close()
        own = error or stored_error(item)
        shared = None
        try:
            if not isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
                shared = self._gather(item, measurer, own)
        except (pytest.fail.Exception, pytest.skip.Exception) as parted:
            shared = parted
        if not (shared and outweighs(shared, own)):
            shared = None
        try:
            if self._job.group.rank == 0:
                super().conclude(item, shared or error)
        finally:
            self._release()
            self._shares = []
        if shared:
            forget_stored_error(item)
            raise_shared(shared)

    def _gather(
        self, item: pytest.Item, measurer: RankMeasurer, error: BaseException | None
    ) -> BaseException | None:
        """Returns what has ended the test on any rank."""
        ending = describe_ending(item, error)
        messages = self._job.meet("after the test's last line", None, Stage.JUDGING, ending)
        self._job.in_steps = False
        own = [
            Share(measured, measurer.repeats.get(name, []))
            for name, measured in measurer.measured.items()
        ]
        gathered = self._job.gather(msgspec.msgpack.encode(own))
        self._shares = [msgspec.msgpack.decode(one, type=list[Share]) for one in gathered]
        return shared_ending([message.ending for message in messages])

    def _new_measurer(self) -> RankMeasurer:
        return RankMeasurer(self._test, self, self._settings, self._job)

    def _gather_evidence(self, pending: list[PendingVerdict]) -> None:
        for measurement in pending:
            add_ranks(measurement, self._shares)

    def _decide(self, pending: PendingVerdict, others: list[PendingVerdict]) -> Decision:
        evidence = pending.evidence
        if not evidence.record.other_ranks:  # a trace file, or no figures
            return pending.decide()
        decision, rank = decide_for_ranks(evidence, pending.rules)
        evidence.record = equal_ranks_once(evidence.record, pending.rules)
        name = evidence.record.name
        pending.timelines = [
            (f"rank {number}", share.first.trace)
            for number in dict.fromkeys([rank, 0])
            for share in self._shares[number]
            if share.first.record.name == name
        ]
        return decision
