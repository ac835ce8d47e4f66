"""Is every budget kept? Budgets are about real time, never corrected time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_opprof.judge.evidence import BUDGETS, Check, Evidence, Rules
from pytest_opprof.judge.scores import median_us, ratio_score, real_score
from pytest_opprof.judge.statistics import Estimate, Noise, Score, mean_of
from pytest_opprof.judge.time_gate import PAIR_NOISE, confirmation, tail
from pytest_opprof.judge.work_gate import WORDS
from pytest_opprof.model.units import format_metric, format_us

_REAL_NOISE = Noise(prior=0.08, weight=4, shared=0.0)


def check_budgets(evidence: Evidence, rules: Rules) -> list[Check]:
    """A check for each budget that is not, or not clearly, kept."""
    checks = [_check(name, limit, evidence, rules) for name, limit in rules.budgets.items()]
    return [check for check in checks if check is not None]


def estimate_speedup(evidence: Evidence) -> Estimate:
    return mean_of(_speedups(evidence), PAIR_NOISE)


def describe_speedup(evidence: Evidence) -> str:
    estimate = estimate_speedup(evidence)
    low, high = estimate.ratio_interval
    return f"speedup {estimate.ratio:.2f}x ({low:.2f}x to {high:.2f}x)"


def _speedups(evidence: Evidence) -> list[Score]:
    pairs = zip(evidence.references, evidence.record.samples, strict=True)
    return [ratio_score(reference, sample, "wall_us") for reference, sample in pairs]


def _check(name: str, limit: float, evidence: Evidence, rules: Rules) -> Check | None:
    record = evidence.record
    metric = "speedup" if name == "at_least" else BUDGETS[name]
    if metric in WORDS:
        count = record.work.counts.get(metric)
        if count is None:
            return Check("unmeasured", metric, f"{name} is set, but {metric} was not counted")
        if count.high <= limit:
            return None
        reason = f"{WORDS[metric]} {format_metric(metric, count.high)}"
        return Check("over_budget", metric, f"{reason}, budget {format_metric(metric, limit)}")
    if not record.samples:  # work only
        return None
    if metric == "speedup":
        excess = [Score(math.log(limit) - s.value, s.error) for s in _speedups(evidence)]
        figures = f"{describe_speedup(evidence)}, at least {limit:g}x required"
        return _confirm(metric, figures, excess, PAIR_NOISE, evidence, rules)
    scores = [real_score(sample, metric) for sample in record.samples]
    excess = [Score(score.value - math.log(limit), score.error) for score in scores]
    figures = f"{format_us(median_us(record.samples, metric))}, budget {format_us(limit)}"
    if metric == "wall_us":
        figures = f"wall time {figures}"
    return _confirm(metric, figures, excess, _REAL_NOISE, evidence, rules)


def _confirm(
    metric: str,
    figures: str,
    excess: Sequence[Score],
    noise: Noise,
    evidence: Evidence,
    rules: Rules,
) -> Check | None:
    """`excess` is each process's log distance past the limit."""
    over = sum(score.value > 1e-12 for score in excess)
    processes = len(excess)
    if over <= processes / 2 and (processes != 2 or not over):
        return None
    final = evidence.is_final(rules)
    if evidence.replica_problem is None and processes >= min(3, rules.runs):
        clearly = mean_of(excess[1:] or excess, noise).bounds(tail(rules, final=final))[0] > 0
        if clearly or (final and over == processes):
            return Check("over_budget", metric, f"{figures}, {confirmation(processes)}")
    why = evidence.replica_problem or (
        f"{over} of {processes} processes missed it. Leave more room, or try a quieter machine"
    )
    return Check("inconclusive", metric, f"{figures}; {why}", open=not final, suspect=True)
