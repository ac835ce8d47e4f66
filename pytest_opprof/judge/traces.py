"""The verdict on one trace file against another."""

from __future__ import annotations

from msgspec import Struct

from pytest_opprof.analysis.causes.culprits import pair_rows
from pytest_opprof.analysis.lanes.swimlanes import is_communication
from pytest_opprof.analysis.work.collectives import NO_COLLECTIVES
from pytest_opprof.analysis.work.counting import IncompleteProfile
from pytest_opprof.analysis.work.imported import count_trace
from pytest_opprof.analysis.work.steps import WHOLE_TRACE
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.work import Work
from pytest_opprof.trace.model import Trace

# A smaller change in a collective's time is no part of the answer to "why is the step slower?".
_LEAST_SHARE_OF_STEP = 0.05


class Measured(Struct):
    """All that the verdict needs of a trace."""

    record: Record
    notes: list[str]
    unmeasured_reason: str | None = None
    steps: list[str] = []  # the names of those that count
    collectives: set[str] = set()  # the rows of the kernel table that are communication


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
    return Measured(
        record,
        counted.notes,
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
        notes=list(new.notes),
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
    listed_us = sum(one.clear_delta_us for one in result.culprits)
    changed = [
        pair
        for pair in pair_rows(result.baseline_work.kernels, result.work.kernels)
        if pair.row.name in names
        and pair not in result.culprits
        and (pair.delta("calls") or abs(pair.clear_delta_us) > least_us)
    ]
    # Where the operators account for it already, it would be counted twice.
    if abs(sum(one.clear_delta_us for one in changed)) > 2 * abs(listed_us):
        result.culprits[:0] = sorted(changed, key=lambda one: -abs(one.clear_delta_us))
