"""The verdict on one trace file against another."""

from __future__ import annotations

from pytest_opprof.analysis.work.counting import IncompleteProfile
from pytest_opprof.analysis.work.imported import count_trace
from pytest_opprof.analysis.work.steps import WHOLE_TRACE
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.work import Work
from pytest_opprof.trace.model import Trace


def judge_traces(
    name: str, new: Trace, old: Trace | None = None, tolerance: float | None = None
) -> Result:
    record, unmeasured_reason, notes, steps = _record(new)
    evidence = Evidence(test=name, record=record, notes=notes, from_files=True, same_file=True)
    if old is None:
        evidence.missing = "the time of one step"
    else:
        evidence.baseline, old_reason, notes, old_steps = _record(old)
        evidence.notes += [f"old trace: {note}" for note in notes if note not in evidence.notes]
        if old_reason:
            unmeasured_reason = f"in the old trace, {old_reason}"
        elif (old.device == "cpu") != (new.device == "cpu"):
            unmeasured_reason = "only one of them has device work"
        elif [WHOLE_TRACE] in (steps, old_steps) and max(len(steps), len(old_steps)) > 1:
            unmeasured_reason = "only one of them is divided into steps; record both alike"
        if old.device_model != new.device_model:
            evidence.notes.append(f"other hardware: {old.device_model} -> {new.device_model}")
    evidence.unmeasured_reason = unmeasured_reason
    tolerances = {} if tolerance is None else dict.fromkeys(("time_us", "wall_us"), tolerance)
    result = decide(evidence, rules := Rules(tolerances={**tolerances})).result
    # Such a list is valid, so it is refused only where its missing end could be the difference.
    if old and (new.may_be_truncated or old.may_be_truncated) and result.verdict != "unchanged":
        evidence.unmeasured_reason = (
            "they differ, and a list has no closing bracket: is it truncated?"
        )
        return decide(evidence, rules).result
    return result


def _record(trace: Trace) -> tuple[Record, str | None, list[str], list[str]]:
    """Also why it has no figure, the notes and the steps' names."""
    environment = Environment("", "", "", trace.device_model, "", "")
    record = Record(None, Conditions(trace.device, None), environment, Work({}))
    try:
        counted, timing = count_trace(trace)
    except IncompleteProfile as error:
        return record, str(error), list(trace.notes), []
    record.work, record.samples = counted.work, [timing]
    return record, None, counted.notes, [step.range.name for step in counted.steps]
