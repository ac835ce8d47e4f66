"""Puts the evidence through every rule. Both the stopping and the verdict rest on this."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec.structs import replace as replace_fields

from pytest_opprof.judge.budgets import check_budgets
from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.compile_rule import check_compile_time, measures_cold
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.limits import FEWEST_TO_CONFIRM
from pytest_opprof.judge.paired_rule import compare_pairs
from pytest_opprof.judge.parts import check_untimed_parts, comparable_parts, compare_first_calls
from pytest_opprof.judge.policy import TIME_NOT_WANTED
from pytest_opprof.judge.recounts import weigh_recounts
from pytest_opprof.judge.result import WORST_FIRST, Verdict
from pytest_opprof.judge.stored_rule import compare_samples
from pytest_opprof.judge.work_gate import (
    compare_work,
    find_uncompared,
    hardware_could_explain,
    has_shrunk,
    same_work,
)
from pytest_opprof.model.metrics import METRICS, STEP_TIMES, STREAM_TIMES
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import UNEVEN, Timing, is_uneven, looks_uneven, median_us, steps_us
from pytest_opprof.model.units import format_us, plural
from pytest_opprof.model.work import Work

_CURE = "Make the step wait for them, and update the baseline if the change is intended"


def without_false_gains(evidence: Evidence, times: list[Comparison]) -> list[Comparison]:
    work = evidence.record.work
    old = evidence.baseline and evidence.baseline.work
    moved = (work.unseen and not (old and old.unseen)) or (
        work.unawaited and not (old and old.unawaited)
    )
    mean = next((time for time in times if time.metric == "mean_us"), None)

    def doubted(time: Comparison) -> Comparison:
        if moved or check_moved_work(evidence, time_compared=True):
            remark = (
                f"; that is no gain if {work.unseen or 'other threads'} now do the work. {_CURE}"
            )
            return replace(time, verdict="not_compared", remark=remark, open=False)
        if work.may_be_truncated:
            remark = "; that is no gain if the file is truncated"
            return replace(time, verdict="not_compared", remark=remark, open=False)
        if time.metric == "item_us" and _has_slowed(times[0], time.tolerance):
            remark = "; that is no gain, since the whole stream is slower. Is it still lazy?"
            return replace(time, verdict="not_compared", remark=remark, open=False)
        if mean and mean.verdict != "improved":
            return replace(time, verdict="unchanged", remark="; the mean time has not improved")
        return time

    return [doubted(time) if time.verdict == "improved" else time for time in times]


def _has_slowed(whole: Comparison, tolerance: float | None) -> bool:
    """Although it has no tolerance of its own."""
    return whole.tolerance is None and whole.interval[0] > (tolerance or 0)


def check_moved_work(evidence: Evidence, *, time_compared: bool) -> list[Check]:
    work, baseline = evidence.record.work, evidence.baseline
    # Where one side's other threads were not counted, neither side's are compared.
    uncompared = baseline and work.in_threads and baseline.work.in_threads is None
    # Time shows what workers have taken over, if the step has always had to wait for them.
    unseen = work.unseen and not (time_compared and baseline and baseline.work.unseen)
    if not (baseline and (unseen or uncompared) and has_shrunk(baseline.work, work)):
        return []
    reason = f"counted work vanished while {work.unseen or 'other threads'} ran, who may now do it"
    return [Check("not_compared", None, f"{reason}. {_CURE}")]


def check_vanished_work(old: Work, new: Work, rules: Rules) -> list[Check]:
    """However a result is wrapped, a step that has put all its work off calls no operator."""
    before, now = (work.counts.get("kernel_count") for work in (old, new))
    if (
        not (before and now and before.low and not now.high)
        or rules.tolerances.get("flops", 0) is None
    ):
        return []
    reason = (
        "the step no longer calls any operator, so it may now return something lazy or cached. "
        "Make it do the work, or update the baseline if that is intended"
    )
    return [Check("not_compared", None, reason)]


def check_items(old: Work, new: Work) -> list[Check]:
    """With fewer items, a step of the same length is a slower one."""
    if not 0 < new.items < old.items / (1 + _ITEMS_TOLERANCE):
        return []
    reason = (
        f"a step now has {plural(new.items, 'item')}, and had {old.items:g}, so its figures are "
        "not comparable. Update the baseline if that is intended"
    )
    return [Check("not_compared", None, reason)]


def has_confirmed_gain(evidence: Evidence, times: list[Comparison]) -> bool:
    # A fixed trace file has no second process, but a device's times are steady.
    steady = evidence.same_file and bool(evidence.record.samples[0].device_us)
    confirmed = steady or len(evidence.pairs or evidence.record.samples) > FEWEST_TO_CONFIRM
    return confirmed and any(time.verdict == "improved" for time in _of_whole_steps(times))


def _of_whole_steps(times: list[Comparison]) -> list[Comparison]:
    return [time for time in times if time.metric in STEP_TIMES]


_ITEMS_TOLERANCE = 0.1  # as for time
_REF_TOLERANCE = 0.05  # of a paired run, as the reference promises
_FAILING = ("regressed", "not_compared")
_NO_OLD_CODE = (
    "it never does under --opprof-stored-only, runs=1 or torchrun, or for a trace file. Record a "
    "baseline on this machine"
)


@dataclass(frozen=True)
class Assessment:
    checks: list[Check]  # worst first
    times: list[Comparison]
    shown: list[Timing]  # the samples behind the result's time


def assess(evidence: Evidence, rules: Rules) -> Assessment:
    times = without_false_gains(evidence, _compare_times(evidence, rules))
    shown = times[0].new if times else evidence.samples
    times += compare_first_calls(evidence, rules) if times else []
    # A part that has improved leaves the step as it was.
    judged = (t for t in times if t.metric in STEP_TIMES or t.verdict != "improved" or t.open)
    checks = [*check_budgets(evidence, rules, shown), *(time.check for time in judged)]
    checks += check_untimed_parts(evidence, rules)
    checks += _check_work(evidence, rules, times)
    if not times:
        checks.append(_without_comparing_time(evidence, rules))
    checks += check_compile_time(evidence, rules)
    return Assessment(
        sorted(checks, key=lambda check: WORST_FIRST.index(check.verdict)), times, shown
    )


def _check_work(evidence: Evidence, rules: Rules, times: list[Comparison]) -> list[Check]:
    if evidence.baseline is None:
        return []
    old, new = evidence.baseline.work, evidence.record.work
    if evidence.same_code and evidence.only_hardware_differs and hardware_could_explain(old, new):
        return []  # the baseline's own code is what has just run
    improved = has_confirmed_gain(evidence, times)

    def is_a_fair_price(name: str) -> bool:
        return improved and METRICS[name].traded_for_time and name not in rules.tolerances

    grown = [
        check for check in compare_work(old, new, rules) if not is_a_fair_price(check.metric or "")
    ]
    time_compared = any(time.tolerance is not None for time in _of_whole_steps(times))
    lost = [] if evidence.excused else find_uncompared(old, new, rules, time_compared=time_compared)
    return [
        *check_moved_work(evidence, time_compared=time_compared),
        *check_vanished_work(old, new, rules),
        *check_items(old, new),
        *(weigh_recounts(check, evidence, rules) for check in grown),
        *(check for check in lost if check.metric not in (other.metric for other in grown)),
    ]


def is_outdated(evidence: Evidence, rules: Rules) -> bool:
    """Whether an update replaces the baseline, whatever its time says."""
    baseline, record = evidence.baseline, evidence.record
    return (
        baseline is None
        or evidence.replaces_another_machines
        or not same_work(baseline.work, record.work)
        or bool(compare_work(baseline.work, record.work, rules))
        or baseline.environment.packages != record.environment.packages
        or bool(evidence.software_changes or (record.samples and not baseline.samples))
        or not math.isclose(baseline.work.items, record.work.items, rel_tol=_ITEMS_TOLERANCE / 2)
        or _has_other_parts(baseline, record)
        or (measures_cold(evidence, rules) and not baseline.work.cold_compiles)
        # Only a new baseline can stand for code that cannot be had.
        or evidence.no_source is not None
        or evidence.commit_was_edited
    )


def _has_other_parts(old: Record, new: Record) -> bool:
    return bool(old.samples and new.samples) and not (
        new.samples[0].parts_us.keys() <= {m for sample in old.samples for m in sample.parts_us}
    )


def must_store(evidence: Evidence, rules: Rules, times: list[Comparison]) -> bool:
    """Rewriting a baseline that still holds would absorb each small slowdown in turn."""

    def holds(time: Comparison) -> bool:
        if time.tolerance is None:
            if time.metric not in STEP_TIMES:
                return True
            return abs(time.change) <= (METRICS[time.metric].tolerance or 0)
        # With the same code, noise alone is no reason for a new file.
        undecided = time.verdict in ("inconclusive", "not_compared")
        unclear = undecided and (evidence.same_code or not time.check.suspect)
        return time.verdict == "unchanged" or (unclear and not time.outdated)

    compiles = {check.verdict for check in check_compile_time(evidence, rules)}
    changed = not all(map(holds, times)) or bool(compiles & {"regressed", "improved"})
    return rules.update and (changed or is_outdated(evidence, rules))


def time_tolerance(evidence: Evidence, rules: Rules, metric: str) -> float | None:
    default = METRICS[metric].tolerance
    if default is not None and evidence.old_side == "ref":
        default = _REF_TOLERANCE
    if metric == "mean_us" or metric in STREAM_TIMES:
        on_device = evidence.record.samples[0].device_us
        default = time_tolerance(evidence, rules, "wall_us" if on_device else "time_us")
    if metric == "mean_us" and default is not None and not evidence.pairs:
        default = max(default, UNEVEN - 1)  # a stored median may stand for the mean
    return rules.tolerances.get(metric, default)


def _compare_times(evidence: Evidence, rules: Rules) -> list[Comparison]:
    samples, baseline = evidence.record.samples, evidence.baseline
    if not evidence.pairs and not (samples and baseline and baseline.samples):
        return []
    if not evidence.pairs:
        return _by(compare_samples, evidence, rules)
    paired = _by(compare_pairs, evidence, rules)
    is_settled = all(time.verdict != "regressed" and not time.open for time in paired)
    if evidence.upgrades and baseline and baseline.samples and is_settled:
        # Both sides had today's packages, so only the stored times can show what those cost.
        stored = _by(compare_samples, replace_fields(evidence, pairs=[]), rules)
        doubted = (t for t in stored if t.change > 0 and (t.open or t.verdict in _FAILING))
        if any(time.is_suspect for time in doubted):
            return stored
    return paired


def _by(
    compare: Callable[[Evidence, Rules, str, float | None], Comparison],
    evidence: Evidence,
    rules: Rules,
) -> list[Comparison]:
    metrics = ["time_us", *["wall_us"] * bool(evidence.record.samples[0].device_us)]
    metrics += ["mean_us"] * _has_means(evidence)
    own = [*((name, evidence) for name in metrics), *comparable_parts(evidence)]
    return [compare(its, rules, name, time_tolerance(its, rules, name)) for name, its in own]


def _has_means(evidence: Evidence) -> bool:
    """Whether the mean parts from the median in every process, and the old side's is known."""
    if not all(is_uneven([sample]) for sample in evidence.samples):
        return False
    if evidence.pairs:
        return all(pair.old.means_us for pair in evidence.pairs)
    assert evidence.baseline is not None
    watched = evidence.baseline.work.watched_steps
    return all(
        old.means_us or (watched and not looks_uneven(steps_us(old, "wall_us")[1:-1]))
        for old in evidence.baseline.samples
    )


def _without_comparing_time(evidence: Evidence, rules: Rules) -> Check:
    samples = evidence.samples
    now = f"{format_us(median_us(samples, 'time_us'))}; " if samples else ""
    if evidence.missing:
        verdict: Verdict = "not_compared" if evidence.has_other_baseline else "new"
        return Check(verdict, None, now + evidence.missing)
    if evidence.baseline is None and evidence.failures:  # of the other side, which is the baseline
        return Check("not_compared", None, now + evidence.failures[0].reason)
    if not samples or rules.tolerances.get("time_us", 0) is None:
        return Check("unchanged", None, "work has not grown")
    if evidence.same_code or evidence.same_files:
        return Check(
            "unchanged", None, "work has not grown, and the step's code is as it was measured"
        )
    if evidence.old_side == "ref" and evidence.failures:
        why = evidence.failures[0].reason
    else:
        cause = evidence.no_source or _NO_OLD_CODE
        why = f"this machine has no stored samples, and the old code did not run: {cause}"
    reason = f"{now}time was not compared: {why}. {TIME_NOT_WANTED}"
    return Check("not_compared", None, reason, about_time=True)
