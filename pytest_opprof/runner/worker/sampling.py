"""The sample-and-judge loop: ask the judge, and fetch another process while it wants one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_opprof.judge.correction import reached_floor
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.scores import CONTENDED_SHARE, contention
from pytest_opprof.judge.verdict import Decision, decide
from pytest_opprof.model.timing import joined, revisited
from pytest_opprof.runner.replicas.pool import Pool
from pytest_opprof.runner.replicas.process import ReplicaError
from pytest_opprof.runner.replicas.protocol import MeasurementRequest, Run
from pytest_opprof.runner.worker.measured import Measured
from pytest_opprof.store.folder import Stored
from pytest_opprof.store.matching import find_baseline

THIS_SIDE = "this side"
# How long a sample waits for a calm core: long when it is stored or may fail a test.
PATIENCE_S = 2.0
BRIEF_PATIENCE_S = 0.15
# Two more would narrow an interval by a tenth, which is not worth starting them for a passing test.
_THRIFTY_RUNS = 3


@dataclass
class PendingVerdict:
    """One measurement on its way to a verdict."""

    take: Measured
    evidence: Evidence
    rules: Rules
    other_take: Measured | None = None  # the other side's first, in a paired run
    best_probe_us: float | None = None  # a replica may not yet have seen the core at full speed
    thrifty: bool = False  # it need not use all of its runs

    @classmethod
    def open(cls, test: str, take: Measured, rules: Rules) -> PendingVerdict:
        evidence = Evidence(
            test=test,
            record=replace(take.record, samples=list(take.record.samples)),
            references=[take.reference] if take.reference else [],
            unmeasured_reason=take.unmeasured_reason,
            input_error=take.input_error,
            notes=list(take.notes),
            from_files=take.from_file,
        )
        return cls(take, evidence, rules)

    def add(self, take: Measured | None, number: int) -> None:
        """Takes in what replica `number` measured, for the first time or again."""
        evidence = self.evidence
        if self.read_the_same_file(take):
            self.rules = replace(self.rules, runs=evidence.replicates)
            return
        again = number < evidence.replicates
        add_sample(evidence, take)
        if again and evidence.replica_problem is None:
            # A speedup's rounds must stay in step with its reference's.
            merge = joined if evidence.references else revisited
            for samples in filter(None, (evidence.record.samples, evidence.references)):
                samples[number] = merge(samples[number], samples.pop())

    def can_revisit(self, number: int) -> bool:
        return number < self.evidence.replicates and self.evidence.replica_problem is None

    def read_the_same_file(self, take: Measured | None) -> bool:
        """Reading a fixed file again confirms nothing."""
        return bool(take and take.from_file and take.record.samples == self.take.record.samples)

    def known(self, *, wanted: bool) -> MeasurementRequest:
        take, conditions = self.take, self.take.record.conditions
        return MeasurementRequest(
            take.record.name,
            take.figures,
            conditions.device,
            conditions.threads,
            conditions.cold_cache,
            take.warm_steps,
            wanted,
            self.best_probe_us,
        )

    def known_by_other(self, *, wanted: bool) -> MeasurementRequest:
        """This side's conditions, with the other side's own figures once it has them."""
        known, other = self.known(wanted=wanted), self.other_take
        if other is None:
            return replace(known, warm_steps=None)
        return replace(known, figures=other.figures, warm_steps=other.warm_steps)


def attach_baseline(case: PendingVerdict, stored: Mapping[str, Stored], machine: str) -> None:
    evidence, update = case.evidence, case.rules.update
    own = stored.get(machine, Stored())
    if own.error and not (update and own.replaceable):
        evidence.input_error = evidence.input_error or own.error
        return
    evidence.baseline, evidence.missing = find_baseline(
        evidence.record, stored, machine, exact=update
    )


def settle(
    cases: Sequence[PendingVerdict], pool: Pool, timeout_s: float, say: Callable[[str], None]
) -> list[Decision]:
    decisions = [decide(case.evidence, case.rules) for case in cases]

    def wanting(*, new_process: bool) -> list[int]:
        return [
            index
            for index, case in enumerate(cases)
            if decisions[index].wants_process
            and new_process == (case.evidence.replicates < case.rules.runs)
        ]

    def sample(indices: list[int], number: int) -> None:
        known = [case.known(wanted=index in indices) for index, case in enumerate(cases)]
        weighty = any(decisions[i].store or (decisions[i].may_fail and number > 1) for i in indices)
        patience_s = PATIENCE_S if weighty else BRIEF_PATIENCE_S
        try:
            # Starting together those that are likely to be needed takes less time.
            likely = max(_likely_replicas(cases[i], decisions[i], number) for i in indices)
            say("starting further processes")
            pool.start([(THIS_SIDE, n + 1) for n in range(likely)], timeout_s)
            say(f"timing in process {number + 1}")
            request = Run(cases[0].evidence.test, known, patience_s=patience_s)
            done = pool.ask((THIS_SIDE, number), request, timeout_s)
            if done.failure:
                raise ReplicaError(f"in a replica the test {done.failure}")
        except ReplicaError as error:
            for index in indices:
                cases[index].evidence.replica_problem = f"{error}. perf(runs=1) does without them"
        else:
            by_name = {take.record.name: take for take in done.measured}
            for index in indices:
                cases[index].add(by_name.get(known[index].name), number)

    number = 0
    while indices := wanting(new_process=True):
        number += 1
        sample(indices, number)
        for index in indices:
            decisions[index] = _decide(cases[index], next_is_up=(THIS_SIDE, number + 1) in pool)
    # Strangers come and go within seconds, so the same processes have more to tell a little later.
    while indices := wanting(new_process=False):
        for number in range(1, max(cases[index].evidence.replicates for index in indices)):
            if due := [index for index in indices if cases[index].can_revisit(number)]:
                sample(due, number)
        for index in indices:
            cases[index].evidence.laps += 1
            decisions[index] = _decide(cases[index], next_is_up=False)
    return decisions


def _decide(case: PendingVerdict, *, next_is_up: bool) -> Decision:
    """Ends the sampling early where more of it is not worth its time."""
    evidence = case.evidence
    decision = decide(evidence, case.rules)
    if not decision.wants_process or _worth_going_on(case, decision, next_is_up=next_is_up):
        return decision
    case.rules = replace(case.rules, runs=evidence.replicates, laps=evidence.laps)
    return decide(evidence, case.rules)


def _worth_going_on(case: PendingVerdict, decision: Decision, *, next_is_up: bool) -> bool:
    samples = case.evidence.record.samples
    if len(samples) < case.rules.runs:
        must = decision.may_fail or not case.thrifty or len(samples) < _THRIFTY_RUNS
        return must or (next_is_up and decision.may_clear)
    # Processes that take turns on our core will not be gone in a few seconds.
    if contention(samples) > CONTENDED_SHARE:
        return False
    return decision.may_fail or (decision.store and not reached_floor(samples))


def _likely_replicas(case: PendingVerdict, decision: Decision, number: int) -> int:
    if case.take.from_file:
        return number
    most = case.rules.runs - 1
    return most if decision.store else min(number + number % 2, most)


def add_sample(evidence: Evidence, take: Measured | None) -> None:
    if take is None:
        evidence.replica_problem = "in a replica the test did not reach this measurement"
    elif take.unmeasured_reason or take.input_error:
        evidence.replica_problem = f"in a replica: {take.unmeasured_reason or take.input_error}"
    else:
        evidence.record.samples += take.record.samples
        evidence.references += [take.reference] if take.reference else []
