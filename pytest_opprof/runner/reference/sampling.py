"""The sample-and-judge loop of a paired run. The other side's takes become the baseline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.timing import joined
from pytest_opprof.runner.reference.interleave import run_pair
from pytest_opprof.runner.replicas.pool import Pool
from pytest_opprof.runner.replicas.process import ReplicaError
from pytest_opprof.runner.replicas.protocol import Done, Run
from pytest_opprof.runner.worker.measured import Measured
from pytest_opprof.runner.worker.sampling import THIS_SIDE, PendingVerdict, add_sample

OTHER_SIDE = "the other side"
_EXTRA_LAPS = 3


def compare_sides(
    cases: Sequence[PendingVerdict], pool: Pool, timeout_s: float, say: Callable[[str], None]
) -> None:
    """Adds pairs to each case's evidence while the judge wants them."""
    for case in cases:
        evidence = case.evidence
        if evidence.unmeasured_reason or evidence.input_error:
            continue
        evidence.paired = True
        for number in _pairs_to_run(case):
            say(f"alternating with the other side, pair {number}")
            try:
                _add_pair(case, cases, number, pool, timeout_s)
            except ReplicaError as error:
                if evidence.baseline is None:
                    evidence.unmeasured_reason = str(error)
                else:
                    evidence.replica_problem = str(error)


def _pairs_to_run(case: PendingVerdict) -> Iterator[int]:
    evidence = case.evidence
    yield 1
    yield from _new_pairs(case)
    # Each run of a test lays its tensors out anew, so going round again sharpens every pair.
    for _ in range(_EXTRA_LAPS):
        if decide(evidence, case.rules).result.verdict != "inconclusive":
            return
        for number in range(1, evidence.replicates + 1):
            if evidence.replica_problem or not evidence.baseline:
                return
            yield number
        yield from _new_pairs(case)  # a lap can reopen a question that was closed


def _new_pairs(case: PendingVerdict) -> Iterator[int]:
    while case.evidence.baseline and decide(case.evidence, case.rules).wants_process:
        yield case.evidence.replicates + 1


def _add_pair(
    case: PendingVerdict, cases: Sequence[PendingVerdict], number: int, pool: Pool, timeout_s: float
) -> None:
    evidence = case.evidence
    first = evidence.baseline is None
    timed = bool(evidence.record.samples)
    this, other = (THIS_SIDE, number), (OTHER_SIDE, number)
    # The first pair also counts the work; both sides do, so that they have done the same.
    known = [one.known(wanted=one is case) for one in cases]
    ours = Run(evidence.test, known, profile=first, in_turns=timed)
    theirs = replace(ours, known=[one.known_by_other(wanted=one is case) for one in cases])
    if timed:
        done = run_pair(pool, {this: ours, other: theirs}, timeout_s)
    else:
        done = {other: pool.ask(other, theirs, timeout_s)}

    take = _other_take(case, done[other], first=first)
    if take is None:
        return
    if evidence.baseline is None:
        case.other_take = take
        evidence.baseline = replace(take.record, samples=[])
    if timed:
        if failure := done[this].failure:
            raise ReplicaError(f"in a replica the test {failure}")
        own = next(iter(done[this].measured), None)
        if case.read_the_same_file(own):
            case.rules = replace(case.rules, runs=1)
        add_sample(evidence, own)
        if evidence.replica_problem is None:
            evidence.baseline.samples += take.record.samples
            if number < evidence.replicates:
                _fold_last_into(number, evidence)


def _fold_last_into(number: int, evidence: Evidence) -> None:
    """A pair's second run is more of the same sample, not a new one."""
    assert evidence.baseline is not None
    # This side's lists begin with the parent's own sample.
    for samples, index in (
        (evidence.record.samples, number),
        (evidence.references, number),
        (evidence.baseline.samples, number - 1),
    ):
        if samples:
            last = samples.pop()
            samples[index] = joined(samples[index], last)


def _other_take(case: PendingVerdict, done: Done, *, first: bool) -> Measured | None:
    evidence = case.evidence
    if done.leak:
        evidence.baseline = None
        evidence.input_error = (
            f"the other side imported {done.leak} from this checkout, so the code would be "
            "compared with itself. Remove the absolute path that leads there, or give the other "
            "side its own environment with --opprof-against-python"
        )
        return None
    if first and (done.absent or not (done.measured or done.failure)):
        what = "test" if done.absent else "measurement"
        evidence.missing = f"the other side has no such {what}"
        return None
    if done.failure or not done.measured:
        raise ReplicaError(f"on the other side the test {done.failure or 'measured nothing'}")
    take = done.measured[0]
    if reason := take.unmeasured_reason or take.input_error:
        raise ReplicaError(f"on the other side: {reason}")
    return take
