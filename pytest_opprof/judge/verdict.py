"""The verdict, its explanation and its caveats, once sampling has ended."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from msgspec.structs import replace

from pytest_opprof.causes.child_processes import describe_children
from pytest_opprof.causes.diagnosis import (
    COLLECTIVE_COUNTS,
    NOT_FOUND,
    describe_additions,
    diagnose,
)
from pytest_opprof.causes.memory_use import (
    describe_grown_kinds,
    describe_holding_lines,
    describe_kinds,
    describe_lost_checkpoints,
)
from pytest_opprof.causes.places import Edit, name_frame
from pytest_opprof.judge import policy
from pytest_opprof.judge.budgets import describe_speedup, estimate_speedup
from pytest_opprof.judge.checks import Assessment, assess, must_store
from pytest_opprof.judge.compile_rule import notes_on_compile_time
from pytest_opprof.judge.estimators import ASSUMED_SPREAD, FEWEST_STEPS
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.parts import FIRST_CALL, describe_parts
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.stored_rule import BUSY_MACHINE, may_read_too_low
from pytest_opprof.judge.work_gate import describe_work, same_work, show_count
from pytest_opprof.model.metrics import COUNTS, METRICS, STEP_TIMES, limits_time
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import is_uneven, median_us, steps_us
from pytest_opprof.model.units import format_us, plural
from pytest_opprof.model.work import Work

_UNEVEN = 1.5  # mean over median; interrupts on a busy machine stay below this
# A first call is read once, and pays for whatever no earlier test has loaded.
_MANYFOLD, _LEAST_FIRST_CALL_US = 5, 100_000


def find_caveats(evidence: Evidence, rules: Rules, *, mean_compared: bool) -> list[str]:
    record = evidence.record
    notes = notes_on_compile_time(evidence, rules)
    if varying := [
        f"{METRICS[name].words} {show_count(name, count)}"
        for name, count in record.work.counts.items()
        if count.low != count.high and not record.work.unseen  # which no setup= would cure
    ]:
        advice = "" if evidence.from_files else ". If they should not, use setup="
        notes.append(f"steps differ: {'; '.join(varying)}" + advice)
    if record.work.uncounted and "budget_flops" in rules.budgets:
        notes.append(f"FLOPs leave out {', '.join(record.work.uncounted)}")
    if not record.samples:
        if skipped := list(filter(limits_time, rules.budgets)):
            notes.append(f"not checked without timing: {', '.join(skipped)}")
        return notes
    sides = [record.samples, evidence.baseline.samples if evidence.baseline else []]
    fewest = min(len(steps_us(sample, "time_us")) for side in sides for sample in side)
    if evidence.baseline and fewest < FEWEST_STEPS and len(evidence.samples) < FEWEST_STEPS:
        notes.append(
            f"too few steps for statistics: with {fewest}, the interval assumes that steps vary "
            f"by {ASSUMED_SPREAD:.0%}. Record {FEWEST_STEPS} or more"
        )
    steps = [steps_us(sample, "wall_us") for sample in record.samples]
    mean_us, median_us = median(map(fmean, steps)), median(map(median, steps))
    if mean_us > _UNEVEN * median_us and not mean_compared:
        notes.append(
            f"a few steps are far slower than the rest: mean {format_us(mean_us)}, median "
            f"{format_us(median_us)}. The verdict is about the median"
        )
    return notes + _first_call(evidence)


def _same_caches(old: Work, new: Work) -> bool:
    was, now = (work.compile_time and work.compile_time.caches for work in (old, new))
    return was == now or not old.ran_compiled


def _first_call(evidence: Evidence) -> list[str]:
    record, baseline = evidence.record, evidence.baseline
    if evidence.pairs:  # the first process has filled the caches for both
        new, old = evidence.pairs[0].new, evidence.pairs[0].old
    elif baseline and baseline.samples and _same_caches(baseline.work, record.work):
        new, old = record.samples[0], baseline.samples[0]
    else:
        return []
    new_us, old_us = new.first_call_us, old.first_call_us
    if not (old_us and new_us and new_us > max(_MANYFOLD * old_us, old_us + _LEAST_FIRST_CALL_US)):
        return []
    return [
        f"the first call took {format_us(new_us)}, and {format_us(old_us)} before; "
        "budget_first_call_us sets a limit"
    ]


_MOST_EDITS, _MOST_IMPORTS = 3, 5
_MOST_CULPRITS = 10  # as many as fit on the report's first screen
#: Called only for a regression, since parsing both sides of a large library takes seconds.
FindEdits = Callable[[], list[Edit]]


@dataclass(frozen=True)
class Decision:
    result: Result
    store: Record | None = None  # the new baseline, if the rest of the test passes


def decide(evidence: Evidence, rules: Rules, find_edits: FindEdits = list) -> Decision:
    record = evidence.record
    result = Result(
        test=evidence.test,
        name=record.name,
        device=record.conditions.device,
        conditions=str(record.conditions),
        verdict="unmeasured",
        budgets=rules.budgets,
        items=rules.items,
        notes=list(evidence.notes),
    )
    fatal = next((failure.reason for failure in evidence.failures if failure.fails), None)
    if reason := fatal or evidence.unmeasured_reason:
        check = policy.without_a_figure(evidence, rules, reason)
        result.verdict, result.reason = check.verdict, reason
        nothing_to_store = rules.update and rules.strict
        result.fails = bool(fatal) or policy.fails(check, rules) or nothing_to_store
        return Decision(result)

    found = assess(evidence, rules)
    worst = found.checks[0]
    result.fails = any(policy.fails(check, rules) for check in found.checks)
    store = record if must_store(evidence, rules, found.times) and not result.fails else None
    result.verdict, result.metric, result.reason = worst.verdict, worst.metric, worst.reason
    # Ranks often outnumber the cores, and their rule allows for it.
    if store and record.conditions.ranks == 1 and may_read_too_low(record.samples):
        store, result.fails = replace(record, samples=[]), rules.strict
        result.notes.append(f"the work is stored without a time: {BUSY_MACHINE}")
    elif store and (failure := evidence.failure("this side")):
        result.fails = rules.strict and not failure.no_second_process
        processes = plural(len(record.samples), "process", "processes")
        result.notes.append(f"the stored time comes from only {processes}: {failure.reason}")
    _fill_figures(result, evidence, found)
    result.parts = describe_parts(evidence, rules, found.times, found.shown)
    _explain(result, evidence, found, find_edits)
    by_mean = result.baseline_mean_us is not None or result.metric == "mean_us"
    if store and evidence.replaces_another_machines and evidence.baseline:
        store = replace(store, accepted_change=result.change)
        result.notes.append(_what_is_replaced(evidence.baseline, result))
    if result.verdict == "over_budget" and result.metric == "total_bytes":
        result.causes = [*describe_kinds(record.work), *result.causes]
        if "peak_bytes" not in result.regressed:
            result.causes += describe_holding_lines(record.work)
    result.notes += _notes_on_times(result, rules)
    result.notes += find_caveats(evidence, rules, mean_compared=by_mean)
    return Decision(result, store)


def _notes_on_times(result: Result, rules: Rules) -> list[str]:
    if result.change is None:
        return []
    notes = [
        f"{METRICS[part.metric].words} is new, so it was not compared; an update records its time"
        for part in result.parts
        if part.change is None and rules.tolerances.get(part.metric, METRICS[part.metric].tolerance)
    ]
    if result.tolerance is None:
        notes.append("the step's time is only reported, since its tolerance is None")
    return notes


def _what_is_replaced(baseline: Record, result: Result) -> str:
    hardware = baseline.environment.device_model or baseline.environment.cpu_model
    accepts = "the change above" if result.verdict == "regressed" else "no regression"
    if result.time_us is not None and result.change is None:
        accepts = f"{accepts} in work, and a time that was not compared"
    return f"it will gate in place of the baseline from {hardware}, and accepts {accepts}"


def _fill_figures(result: Result, evidence: Evidence, found: Assessment) -> None:
    record, baseline, times = evidence.record, evidence.baseline, found.times
    result.work, result.baseline_work = record.work, baseline.work if baseline else None
    result.processes = max(1, len(record.samples), 1 + len({pair.pid for pair in evidence.pairs}))
    result.no_source = evidence.no_source
    by_old_code = evidence.old_record and (times or evidence.old_side == "ref")
    if times[0].paired if evidence.pairs else by_old_code:
        result.compared_with, result.baseline_commit = evidence.old_side, evidence.baseline_commit
    elif baseline:
        result.compared_with = "samples" if times else "work"
    by_metric = {time.metric: time for time in times if time.metric in STEP_TIMES}
    wall = by_metric.get("wall_us")
    if mean := by_metric.get("mean_us"):
        result.mean_us, result.baseline_mean_us = mean.time_us, mean.baseline_us
    if found.shown:
        result.time_us = median_us(found.shown, "time_us")
        result.wall_us = wall.time_us if wall else median_us(found.shown, "wall_us")
        if not mean and is_uneven(found.shown):
            result.mean_us = median_us(found.shown, "mean_us")
        result.first_call_us = record.samples[0].first_call_us
        result.samples_us = [steps_us(sample, "time_us") for sample in found.shown]
    if evidence.speedups:
        result.speedup, result.speedup_interval = estimate_speedup(evidence)
    if times:
        result.baseline_us, result.baseline_wall_us = (
            times[0].baseline_us,
            (wall or times[0]).baseline_us,
        )
        result.baseline_samples_us = [steps_us(sample, "time_us") for sample in times[0].old]
        shown = by_metric.get(result.metric or "", times[0])
        result.change, result.change_interval = shown.change, shown.interval
        result.tolerance = shown.tolerance


def _explain(result: Result, evidence: Evidence, found: Assessment, find_edits: FindEdits) -> None:
    checks = found.checks
    about_time = [time.check for time in found.times]
    regressed = [check for check in checks if check.verdict == "regressed"]
    result.further_reasons = [
        f"also regressed: {'time ' if check.metric == 'time_us' else ''}{check.reason}"
        for check in regressed
        if check is not checks[0]
    ]
    notes = [
        f"{check.verdict}: {check.reason}"
        for check in checks[1:]
        if check.verdict not in ("unchanged", "regressed")
        and not (
            check.verdict == "inconclusive" and check in about_time and check.metric in STEP_TIMES
        )
        and not (check.verdict == "inconclusive" and {check.metric, result.metric} <= {*COUNTS})
    ]
    if evidence.speedups and result.metric != "speedup":
        notes.append(describe_speedup(evidence))
    if (baseline := evidence.baseline) is not None:
        work = evidence.record.work
        notes += describe_work(baseline.work, work, but={check.metric for check in regressed})
        if (
            evidence.only_hardware_differs
            and evidence.same_code
            and not same_work(baseline.work, work)
        ):
            notes.append("the baseline comes from other hardware, where this code does other work")
        if evidence.software_changes:
            notes.append(f"since the baseline: {'; '.join(evidence.software_changes)}")
        # The old side's own profile has this machine's times.
        old = result.baseline_work = (evidence.old_record or baseline).work
        if not (work.counts and old.counts):  # too large to profile, so there are no operators
            result.regressed = [time.metric for time in found.times if time.verdict == "regressed"]
            result.notes[:0] = notes
            return
        if not result.fails and not (work.series or old.series):
            notes += describe_additions(old, work)
        edits = find_edits() if result.verdict == "regressed" else []
        _name_causes(result, evidence, found, old, edits)
    elif (step_us := result.mean_us or result.wall_us) and not evidence.from_files:
        result.work = evidence.record.work.scaled_to(step_us)
    result.notes[:0] = notes


def _name_causes(
    result: Result, evidence: Evidence, found: Assessment, old: Work, edits: list[Edit]
) -> None:
    new_us, old_us = (
        result.mean_us if result.baseline_mean_us else result.wall_us,
        result.baseline_mean_us or result.baseline_wall_us,
    )
    work = result.work = evidence.record.work.scaled_to(new_us) if new_us else evidence.record.work
    old = result.baseline_work = old.scaled_to(old_us) if old_us else old
    regressed = [
        METRICS[check.metric or ""] for check in found.checks if check.verdict == "regressed"
    ]
    result.regressed = [metric.name for metric in sorted(regressed, key=lambda one: one.rank)]
    telling = next(iter(result.regressed), None)
    slower = (
        time.time_us - time.baseline_us
        for time in found.times
        if time.verdict == "regressed" and time.metric != FIRST_CALL
    )
    result.slower_by_us = max(slower, default=0.0)
    if result.regressed == [FIRST_CALL]:  # the operators are those of later steps
        result.slower_by_us, result.edits = 0.0, edits[:_MOST_EDITS]
        if imports := evidence.new_imports:
            result.causes = [f"the first call now imports {_some_of(imports)}"]
        result.causes += [f"{name_frame(edit)} was edited" for edit in result.edits]
        return
    diagnosis = diagnose(old, work, telling, result.slower_by_us, edits)
    result.causes, result.edits = diagnosis.causes, diagnosis.edits
    if in_children := list(describe_children(old, work, result.slower_by_us)):
        # The step's own functions have only waited for them.
        result.causes = [*in_children, *(f"{name_frame(e)} was edited" for e in result.edits)]
        diagnosis.culprits = [culprit for culprit in diagnosis.culprits if culprit.work_changed]
    if {"peak_bytes", "total_bytes"} & {*result.regressed}:
        _explain_memory(result, old, work)
    if telling in COLLECTIVE_COUNTS:  # their rows have no times that could account for it
        result.slower_by_us = 0.0
    result.culprits = diagnosis.culprits[:_MOST_CULPRITS]


def _explain_memory(result: Result, old: Work, new: Work) -> None:
    kinds = list(describe_grown_kinds(old, new))
    # Weights and state are older than the step, so that no operator shows their growth.
    causes = [cause for cause in result.causes if not (kinds and cause.startswith(NOT_FOUND))]
    lost = list(describe_lost_checkpoints(old, new))
    # The first lines name the place, where an operator shows one.
    at = 0 if lost or result.regressed[0] == "total_bytes" else 2
    result.causes = [*lost, *causes[:at], *kinds, *causes[at:]]
    if "peak_bytes" in result.regressed:
        result.causes += describe_holding_lines(new)


def _some_of(names: list[str]) -> str:
    """The public ones first, since a package brings private helpers along."""
    shown = sorted(names, key=lambda name: ("._" in f".{name}", name in sys.stdlib_module_names))
    more = f" and {len(shown) - _MOST_IMPORTS} more" if shown[_MOST_IMPORTS:] else ""
    return ", ".join(shown[:_MOST_IMPORTS]) + more
