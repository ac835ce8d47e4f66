"""The one function that decides. Everything else shows its answer."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from pytest_opprof.analysis.causes.diagnosis import diagnose
from pytest_opprof.judge.budgets import check_budgets, describe_speedup, estimate_speedup
from pytest_opprof.judge.caveats import find_caveats
from pytest_opprof.judge.correction import disagreement
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.judge.scores import may_read_too_low, median_us
from pytest_opprof.judge.time_gate import BUSY_MACHINE, Comparison, compare_time
from pytest_opprof.judge.work_gate import TRADED_FOR_TIME, compare_work, describe_work, same_work
from pytest_opprof.model.timing import steps_us
from pytest_opprof.model.units import format_us

_MOST_CULPRITS = 10
_MOST_TELLING: tuple[str | None, ...] = (
    *("recompiles", "graph_breaks", "flops", "syncs", "retained_bytes", "allocated_bytes"),
    *("peak_bytes", "kernel_count", "time_us", "wall_us"),
)


@dataclass(frozen=True)
class Decision:
    result: Result
    wants_process: bool = False  # ask again with one more sample
    may_fail: bool = False  # as things stand it fails, or it looks slower than is allowed
    may_clear: bool = False  # a few more processes have a fair chance of settling something
    store: bool = False  # make it the baseline, if the whole test passes


def decide(evidence: Evidence, rules: Rules) -> Decision:
    record = evidence.record
    result = Result(
        test=evidence.test,
        name=record.name,
        device=record.conditions.device,
        conditions=str(record.conditions),
        verdict="unmeasured",
        budgets=rules.budgets,
        notes=list(evidence.notes),
    )
    if (
        reason := evidence.input_error
        or evidence.unmeasured_reason
        or _probe_problem(evidence, rules)
    ):
        if not (
            evidence.input_error or evidence.unmeasured_reason
        ):  # work is counted, whatever the probes say
            untimed = replace(evidence, record=replace(record, samples=[]), references=[])
            by_work = decide(replace(untimed, notes=[*evidence.notes, reason]), rules)
            if by_work.result.verdict in ("regressed", "over_budget"):
                return by_work
        result.reason = reason
        result.fails = bool(evidence.input_error or rules.budgets or rules.strict)
        return Decision(result)

    times = _compare_times(evidence, rules)
    budgets = check_budgets(evidence, rules)
    checks = [
        *budgets,
        *(comparison.check for comparison in times),
        *_work_checks(evidence, rules, times),
    ]
    keeps_baseline = _keeps_baseline(evidence, rules, times)
    must_record = rules.update and not keeps_baseline
    obstacle = _obstacle_to_storing(evidence, rules) if must_record else None
    if obstacle:
        checks = [Check("inconclusive", None, f"not stored: {obstacle}"), *budgets]
    checks.sort(key=lambda check: WORST_FIRST.index(check.verdict))
    worst = checks[0]
    result.verdict, result.metric, result.reason = worst.verdict, worst.metric, worst.reason
    result.fails = any(_fails(check, rules) for check in checks)
    _fill_figures(result, evidence, times)
    _explain(result, evidence, rules, checks, times)

    settled = worst.verdict == "over_budget" or (worst.verdict == "regressed" and result.fails)
    wants_process = any(f.open and (f.suspect or not settled) for f in checks) or (
        must_record and bool(record.samples) and not settled
    )
    harmless = [comparison.check for comparison in times if not comparison.may_regress]
    hopeless = [comparison.check for comparison in times if not comparison.may_clear]
    return Decision(
        result,
        wants_process=wants_process and not evidence.is_final(rules),
        may_fail=result.fails or any(one.suspect and one not in harmless for one in checks),
        may_clear=any(one.open and one not in hopeless for one in checks),
        store=must_record and not result.fails and not obstacle,
    )


def _probe_problem(evidence: Evidence, rules: Rules) -> str | None:
    new, old = evidence.record.samples, evidence.baseline.samples if evidence.baseline else []
    return (
        disagreement(new, old) if new and old and not rules.update and not evidence.paired else None
    )


def _obstacle_to_storing(evidence: Evidence, rules: Rules) -> str | None:
    if evidence.is_final(rules) and may_read_too_low(evidence.record.samples):
        return evidence.replica_problem or BUSY_MACHINE
    return evidence.replica_problem


def _fails(check: Check, rules: Rules) -> bool:
    if check.verdict in ("over_budget", "unmeasured"):
        return True  # here, unmeasured is a budget that could not be checked
    if rules.update:  # a comparison never fails; a baseline that could not be taken may
        return rules.strict and check.verdict == "inconclusive" and check.metric is None
    return check.verdict == "regressed" or (
        rules.strict and check.verdict in ("new", "inconclusive")
    )


def _compare_times(evidence: Evidence, rules: Rules) -> list[Comparison]:
    samples = evidence.record.samples
    if not samples or evidence.baseline is None or not evidence.baseline.samples:
        return []
    metrics = ("time_us", "wall_us") if samples[0].device_us else ("time_us",)
    return [compare_time(evidence, rules, metric) for metric in metrics]


def _work_checks(evidence: Evidence, rules: Rules, times: list[Comparison]) -> list[Check]:
    record, baseline = evidence.record, evidence.baseline
    checks = [] if baseline is None else compare_work(baseline.work, record.work, rules)
    if any(comparison.check.verdict == "improved" for comparison in times):
        checks = [check for check in checks if check.metric not in TRADED_FOR_TIME]
    if evidence.missing:
        now = f"{format_us(median_us(record.samples, 'time_us'))}; " if record.samples else ""
        checks.append(Check("new", None, now + evidence.missing))
    elif not times and evidence.replica_problem:
        checks.append(Check("inconclusive", None, evidence.replica_problem))
    elif not times:
        checks.append(Check("unchanged", None, "work has not grown"))
    return checks


def _keeps_baseline(evidence: Evidence, rules: Rules, times: list[Comparison]) -> bool:
    """Rewriting a baseline that still holds would absorb each small slowdown in turn."""
    baseline = evidence.baseline
    if baseline is None or evidence.missing or not same_work(baseline.work, evidence.record.work):
        return False
    well_sampled = len(baseline.samples) >= rules.runs
    return all(
        not one.check.suspect
        and one.check.verdict in ("unchanged", "inconclusive" if well_sampled else "")
        for one in times
    )


def _fill_figures(result: Result, evidence: Evidence, times: list[Comparison]) -> None:
    record, baseline = evidence.record, evidence.baseline
    result.work = record.work
    result.baseline_work = baseline.work if baseline else None
    result.processes = max(1, len(record.samples))
    if record.samples:
        result.time_us = median_us(record.samples, "time_us")
        result.wall_us = median_us(record.samples, "wall_us")
        result.samples_us = [steps_us(sample, "time_us") for sample in record.samples]
    if evidence.references:
        speedup = estimate_speedup(evidence)
        result.speedup, result.speedup_interval = speedup.ratio, speedup.ratio_interval
    if times and baseline:
        result.baseline_us = times[0].baseline_us
        result.baseline_samples_us = [steps_us(sample, "time_us") for sample in baseline.samples]
        shown = next((one for one in times if one.check.metric == result.metric), times[0])
        low, high = shown.estimate.ratio_interval
        result.change, result.change_interval = shown.estimate.ratio - 1, (low - 1, high - 1)
        result.tolerance, result.corrected = shown.tolerance, shown.corrected


def _explain(
    result: Result,
    evidence: Evidence,
    rules: Rules,
    checks: list[Check],
    times: list[Comparison],
) -> None:
    record, baseline = evidence.record, evidence.baseline
    about_time = [comparison.check for comparison in times]
    notes = [
        f"{check.verdict}: {check.reason}"
        for check in checks[1:]
        # Work that grew is described below, with the rest of the work.
        if check.verdict not in ("unchanged", "regressed") or check in about_time
        if not (check.verdict in ("unchanged", "inconclusive") and check in about_time)
    ]
    if evidence.references and result.metric != "speedup":
        notes.append(describe_speedup(evidence))
    if baseline is not None:
        but = result.metric if result.verdict == "regressed" else None
        notes += describe_work(baseline.work, record.work, but=but)
        if changes := record.environment.differences(baseline.environment, hardware=False):
            notes.append(f"since the baseline: {'; '.join(changes)}")
        regressed = [check.metric for check in checks if check.verdict == "regressed"]
        # Counted work is exact, so it says more about the cause than time does.
        metric = min(regressed, key=_MOST_TELLING.index, default=None)
        slower_by_us = max(
            (
                one.baseline_us * (one.estimate.ratio - 1)
                for one in times
                if one.check.verdict == "regressed"
            ),
            default=0.0,
        )
        diagnosis = diagnose(baseline.work, record.work, metric, slower_by_us)
        result.causes, result.culprits = diagnosis.causes, diagnosis.culprits[:_MOST_CULPRITS]
    result.notes = notes + result.notes + find_caveats(evidence, rules)
