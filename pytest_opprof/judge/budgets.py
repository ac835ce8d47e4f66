"""Is every budget kept? A budget needs no baseline."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_opprof.judge import limits
from pytest_opprof.judge.compile_rule import BUDGET
from pytest_opprof.judge.estimators import Noise, Score, mean_of, ratio_score, time_score
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.paired_rule import PAIR_NOISE
from pytest_opprof.judge.parts import having
from pytest_opprof.judge.rule import classify, paying_for_looks
from pytest_opprof.model.metrics import BUDGETS, METRICS, is_part
from pytest_opprof.model.timing import Timing, is_uneven, median_us
from pytest_opprof.model.units import format_metric, format_us
from pytest_opprof.model.work import Work

_REAL_NOISE = Noise(prior=0.08, weight=4)  # between the trial's processes, with nothing cancelled
_ROUNDING = 1e-12  # a time that equals its budget keeps it


def check_budgets(evidence: Evidence, rules: Rules, shown: list[Timing]) -> list[Check]:
    """A check for each budget that is not clearly kept. The result's time is that of `shown`."""
    budgets = ((name, limit) for name, limit in rules.budgets.items() if name != BUDGET)
    checks = (_check(name, limit, evidence, rules, shown) for name, limit in budgets)
    return [check for check in checks if check is not None]


def estimate_speedup(evidence: Evidence) -> tuple[float, tuple[float, float]]:
    estimate = mean_of([ratio_score(pair, "wall_us") for pair in evidence.speedups], PAIR_NOISE)
    low, high = estimate.interval
    return math.exp(-estimate.value), (math.exp(-high), math.exp(-low))


def describe_speedup(evidence: Evidence) -> str:
    speedup, (low, high) = estimate_speedup(evidence)
    return f"speedup {speedup:.2f}x ({low:.2f}x to {high:.2f}x)"


def _check(
    name: str, limit: float, evidence: Evidence, rules: Rules, shown: list[Timing]
) -> Check | None:
    if name in BUDGETS and not BUDGETS[name].is_time:
        metric, words = BUDGETS[name].name, BUDGETS[name].words
        if (count := evidence.record.work.counts.get(metric)) is None:
            return Check(
                "not_compared",
                metric,
                f"{name} is set, but {metric} was not counted",
                of_budget=True,
            )
        most = max([count.high, *_recurring(metric, evidence.record.work)])
        reason = f"{words} {format_metric(metric, most)}, budget {format_metric(metric, limit)}"
        return Check("over_budget", metric, reason) if most > limit else None
    if not shown:  # work only
        return None
    if name == "at_least":
        scores = [ratio_score(pair, "wall_us") for pair in evidence.speedups]
        excess = [Score(score.value + math.log(limit), score.error) for score in scores]
        figures = f"{describe_speedup(evidence)}, at least {limit:g}x required"
        return _confirm("speedup", figures, excess, PAIR_NOISE, evidence, rules)
    metric = BUDGETS[name].name
    if metric == "first_call_us":
        return _check_first_call(evidence.record.samples[0].first_call_us, limit)
    samples, is_wall_time = evidence.samples, metric == "wall_us" or not shown[0].device_us
    if is_part(metric):
        shown, samples = having(shown, metric), having(samples, metric)
        if not shown:
            reason = f"{METRICS[metric].words} has a budget, and this step gave no such time"
            return Check("not_compared", metric, reason, of_budget=True)
    elif is_wall_time and is_uneven(shown):  # the median would leave the slow steps out
        metric = "mean_us"
    if (time_us := median_us(shown, metric)) <= limit:
        return None
    scores = [time_score(sample, metric) for sample in samples]
    excess = [Score(score.value - math.log(limit), score.error) for score in scores]
    which = "" if metric == "time_us" else f"{METRICS[metric].words} "
    figures = f"{which}{format_us(time_us)}, budget {format_us(limit)}"
    return _confirm(metric, figures, excess, _REAL_NOISE, evidence, rules)


def _recurring(metric: str, work: Work) -> list[int]:
    """The count that at least two of the later steps reach, if those differ."""
    return sorted(work.series.counts.get(metric, ()))[-2:-1] if work.series else []


def _check_first_call(time_us: float | None, limit_us: float) -> Check | None:
    """By one reading: any further process would find the caches on disk warm."""
    if time_us is None:
        return Check(
            "not_compared", "first_call_us", "the first call was not timed", of_budget=True
        )
    reason = f"first call {format_us(time_us)}, budget {format_us(limit_us)}"
    return Check("over_budget", "first_call_us", reason) if time_us > limit_us else None


def _confirm(
    metric: str,
    figures: str,
    excess: Sequence[Score],
    noise: Noise,
    evidence: Evidence,
    rules: Rules,
) -> Check | None:
    """`excess` is each process's log distance past the limit."""
    over, processes = sum(score.value > _ROUNDING for score in excess), len(excess)
    if not over or (over <= processes / 2 and processes > limits.FEWEST_TO_CONFIRM):
        return None
    # Where no other process can start, those that have run must decide.
    why = limits.why_no_more(evidence)
    last = bool(why) or limits.is_last_look(evidence, rules)
    if last or processes > limits.FEWEST_TO_CONFIRM:
        estimate = mean_of(excess[1:] or excess, noise)
        interval = paying_for_looks(estimate, 0.0, limits.tail(rules, processes, last=last))
        if classify(interval, 0.0) == "regressed" or (last and over == processes):
            confirmed = limits.confirmation_of(evidence, processes) + (f": {why}" if why else "")
            return Check("over_budget", metric, f"{figures}, {confirmed}")
    why = f"{over} of {processes} {limits.samples_are(evidence)} missed it"
    why += ". Leave more room, or try a quieter machine"
    return Check("inconclusive", metric, f"{figures}; {why}", open=not last, suspect=True)
