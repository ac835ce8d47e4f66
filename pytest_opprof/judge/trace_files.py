"""The verdict on one trace file against another, or on one job's traces against another's.

In a job, a step's time is its slowest rank's. Work is compared rank by rank.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.causes.culprits import pair_rows
from pytest_opprof.count.collectives import NO_COLLECTIVES
from pytest_opprof.count.counting import IncompleteProfile
from pytest_opprof.count.imported import count_trace
from pytest_opprof.count.steps import WHOLE_TRACE
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.judge.verdict import decide
from pytest_opprof.lanes.findings import notes_on_cores
from pytest_opprof.lanes.stragglers import Job, Rank
from pytest_opprof.lanes.swimlanes import is_communication
from pytest_opprof.model.metrics import COUNTS
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.units import format_us
from pytest_opprof.model.work import Work
from pytest_opprof.traces.events import Trace

# A smaller change in a collective's time is no part of the answer to "why is the step slower?".
_LEAST_SHARE_OF_STEP = 0.05


class Measured(Struct):
    """All that the verdict needs of a trace."""

    record: Record
    notes: list[str]
    unmeasured_reason: str | None = None
    steps: list[str] = []  # the names of those that count
    collectives: set[str] = set()  # the rows of the kernel table that are communication
    findings: list[str] = []  # shown for the new trace only: the old one's may say the opposite


def measure(trace: Trace) -> Measured:
    environment = Environment("", "", "", trace.device_model, "", "")
    record = Record(None, Conditions(trace.device, None), environment, Work({}))
    try:
        counted, timing = count_trace(trace)
    except IncompleteProfile as error:
        record.work.may_be_truncated = trace.may_be_truncated
        return Measured(record, list(trace.notes), str(error))
    record.work, record.samples = counted.work, [timing]
    tasks = (event for step in counted.steps for event in (*step.device, *step.collectives))
    figures, findings = notes_on_cores(trace)
    return Measured(
        record,
        counted.notes + figures,
        findings=findings,
        steps=[step.range.name for step in counted.steps],
        collectives={event.name for event in tasks if is_communication(event)},
    )


def judge_traces(
    name: str, new: Trace, old: Trace | None = None, tolerance: float | None = None
) -> Result:
    return judge_measured(name, measure(new), measure(old) if old else None, tolerance)


def judge_measured(
    name: str, new: Measured, old: Measured | None = None, tolerance: float | None = None
) -> Result:
    evidence = Evidence(
        test=name,
        record=new.record,
        notes=new.notes + new.findings,
        from_files=True,
        same_file=True,
        excused=True,
    )
    evidence.unmeasured_reason = new.unmeasured_reason
    tolerances = {} if tolerance is None else dict.fromkeys(("time_us", "wall_us"), tolerance)
    rules = Rules(tolerances={**tolerances})
    if old is None:
        evidence.missing = "the time of one step"
        return decide(evidence, rules).result
    evidence.baseline = old.record
    if "collectives" in new.record.work.counts:  # so that a first one is an increase
        old.record.work.counts.setdefault("collectives", NO_COLLECTIVES["collectives"])
    evidence.notes += [f"old trace: {note}" for note in old.notes if note not in new.notes]
    evidence.unmeasured_reason = _why_not_comparable(new, old) or new.unmeasured_reason
    models = [side.record.environment.device_model for side in (old, new)]
    if models[0] != models[1]:
        evidence.notes.append(f"other hardware: {' -> '.join(models)}")
    result = decide(evidence, rules).result
    # Such a list is valid, so it is refused only where its missing end could be the difference.
    unclosed = any(side.record.work.may_be_truncated for side in (old, new))
    if unclosed and result.verdict != "unchanged":
        evidence.unmeasured_reason = (
            "they differ, and a list has no closing bracket: is it truncated?"
        )
        return decide(evidence, rules).result
    if result.metric != "collectives":
        _name_collectives(result, new.collectives | old.collectives)
    return result


def _why_not_comparable(new: Measured, old: Measured) -> str | None:
    if old.unmeasured_reason:
        return f"in the old trace, {old.unmeasured_reason}"
    if (old.record.conditions.device == "cpu") != (new.record.conditions.device == "cpu"):
        return "only one of them has device work"
    if [WHOLE_TRACE] in (new.steps, old.steps) and max(len(new.steps), len(old.steps)) > 1:
        return "only one of them is divided into steps; record both alike"
    return None


def _name_collectives(result: Result, names: set[str]) -> None:
    """A collective runs long after its operator has returned, so no operator's row need show it."""
    if not (result.work and result.baseline_work and result.wall_us):
        return
    least_us = _LEAST_SHARE_OF_STEP * result.wall_us
    listed_us = sum(culprit.clear_delta_us for culprit in result.culprits)
    changed = [
        pair
        for pair in pair_rows(result.baseline_work.kernels, result.work.kernels)
        if pair.row.name in names
        and pair not in result.culprits
        and (pair.delta("calls") or abs(pair.clear_delta_us) > least_us)
    ]
    # Where the operators account for it already, it would be counted twice.
    if abs(sum(culprit.clear_delta_us for culprit in changed)) > 2 * abs(listed_us):
        result.culprits[:0] = sorted(changed, key=lambda culprit: -abs(culprit.clear_delta_us))


_NO_COMMON_STEP = "the ranks have no step in common; record the same steps on each"


class MeasuredJob(NamedTuple):
    job: Job
    ranks: dict[int, Measured]


def judge_jobs(
    name: str, new: MeasuredJob, old: MeasuredJob | None = None, tolerance: float | None = None
) -> tuple[Result, int]:
    """Also the rank whose work the result shows. Both jobs must have the same ranks."""
    new_ranks, old_ranks = _with_slowest_times(new.ranks), old and _with_slowest_times(old.ranks)
    results = {
        rank: judge_measured(name, measured, old_ranks[rank] if old_ranks else None, tolerance)
        for rank, measured in new_ranks.items()
    }

    def worst_first(rank: int) -> tuple[bool, int, bool, bool]:
        result = results[rank]
        return (
            result.verdict != "unmeasured",  # the other ranks' times may then be too low
            WORST_FIRST.index(result.verdict),
            result.metric not in COUNTS,
            rank != new.job.slowest.number,
        )

    shown = min(results, key=worst_first)
    result = results[shown]
    alike = all(one.reason == result.reason for one in results.values())
    if not alike and (result.verdict == "unmeasured" or result.metric in COUNTS):
        result.reason = f"on rank {shown}, {result.reason}"
    result.conditions += f", {len(results)} ranks"
    if result.verdict != "unmeasured":
        if old:
            _explain_waiting(result, new.job, old.job)
            result.notes += new.job.notes
        result.notes.append(f"a step's time is its slowest rank's; the work is rank {shown}'s")
    return result, shown


def _with_slowest_times(ranks: dict[int, Measured]) -> dict[int, Measured]:
    timed = {rank: measured for rank, measured in ranks.items() if measured.record.samples}
    if not timed:
        return ranks
    places = [{name: n for n, name in enumerate(measured.steps)} for measured in timed.values()]
    common = [name for name in places[0] if all(name in place for place in places)]
    if not common:
        reason = {"unmeasured_reason": _NO_COMMON_STEP}
        return ranks | {rank: replace(measured, **reason) for rank, measured in timed.items()}
    samples = [measured.record.samples[0] for measured in timed.values()]

    def slowest(field: str) -> list[float]:
        sides = [(getattr(sample, field), at) for sample, at in zip(samples, places, strict=True)]
        sides = [(times_us, at) for times_us, at in sides if times_us]
        return [max(times_us[at[name]] for times_us, at in sides) for name in common if sides]

    fields = ("wall_us", "cpu_us", "delay_us", "device_us")
    timing = replace(samples[0], **{field: slowest(field) for field in fields})
    return ranks | {
        rank: replace(measured, record=replace(measured.record, samples=[timing]))
        for rank, measured in timed.items()
    }


def _explain_waiting(result: Result, new: Job, old: Job) -> None:
    if not (new.collectives and old.collectives):
        return
    if straggler := new.straggler:
        before = next(rank for rank in old.ranks if rank.number == straggler.number)
        now_us, was_us = (_per_step_us([rank], "held_up_ns") for rank in (straggler, before))
        # It is the cause only if it accounts for most of the slowdown.
        is_cause = 0 < result.slower_by_us < 2 * (now_us - was_us)
        (result.causes if is_cause else result.notes).insert(
            0,
            f"rank {straggler.number} is the straggler: the others wait {format_us(now_us)} a "
            f"step for it, was {format_us(was_us)}",
        )
    waiting, transfer = (
        " -> ".join(format_us(_per_step_us(job.ranks, field)) for job in (old, new))
        for field in ("waiting_ns", "transfer_ns")
    )
    result.notes.append(
        f"in collectives, per rank and step: waiting {waiting}; transfer {transfer}"
    )


def _per_step_us(ranks: list[Rank], field: str) -> float:
    total_ns: int = sum(getattr(rank, field) for rank in ranks)
    return total_ns / sum(len(rank.steps) or 1 for rank in ranks) / 1000
