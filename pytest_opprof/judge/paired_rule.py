"""Is it slower than the old code, run in turns with it?"""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_opprof.judge import limits
from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.estimators import Noise, mean_of, ratio_score
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Verdict
from pytest_opprof.model.timing import median_us, steps_us
from pytest_opprof.model.units import format_us, plural

# Nine in ten of the trial's pairs of equal code differ by less than 3%, and a few by far more.
PAIR_NOISE = Noise(prior=0.025, weight=5)
_DEVICE_NOISE = Noise(prior=0.005, weight=5)  # a recorded V100's steps differ by 0.14%
_SLOWER_OUTSIDE = 2  # a shared core's fastest rounds seldom fall this far behind


def compare_pairs(
    evidence: Evidence, rules: Rules, metric: str, tolerance: float | None
) -> Comparison:
    limit = math.inf if tolerance is None else math.log1p(tolerance)
    pairs = evidence.pairs[1:] or evidence.pairs  # the one that raised the suspicion is no proof
    scores = [ratio_score(pair, metric) for pair in pairs]
    on_device = metric == "time_us" and pairs[0].new.device_us
    estimate = mean_of(scores, _DEVICE_NOISE if on_device else PAIR_NOISE)
    new, old = [pair.new for pair in pairs], [pair.old for pair in pairs]
    # Turns cancel the machine's state and two medians do not, so the ratio gives the old time.
    baseline_us = median_us(new, metric) / math.exp(estimate.value)
    found = Comparison(metric, tolerance, estimate, new, old, baseline_us)

    low, high = estimate.interval
    surely_low, surely_high = estimate.bounds(limits.tail(evidence, rules))
    last = limits.is_last_look(evidence, rules)
    confirmed = f", {limits.confirmation(len(evidence.pairs), 'pair', 'pairs')}"
    if last or len(evidence.pairs) > limits.FEWEST_TO_CONFIRM:
        # Before the last look, the whole interval must be past the tolerance.
        # At the last, an interval that is wholly past it fails however wide it is.
        if (surely_low > 0 and (estimate.value if last else low) > limit) or (last and low > limit):
            return replace(found, verdict="regressed", remark=confirmed)
        if surely_high < 0 and (estimate.value if last else high) < -limit:
            return _unless_slower_outside(
                evidence, replace(found, verdict="improved", remark=confirmed)
            )
    if high <= limit:
        return _unless_slower_outside(evidence, replace(found, open=estimate.value < -limit))
    why = limits.why_no_more(evidence)
    if why and min(score.value for score in scores) > max(limits.FAR_PAST_NOISE, limit):
        return replace(found, verdict="regressed", remark=f", unconfirmed: {why}")
    if why:
        return replace(found, verdict="not_compared", remark=f", unconfirmed: {why}")
    remark = (
        f"; {plural(len(evidence.pairs), 'pair')} cannot tell whether that is within "
        f"{tolerance:.0%}. Try a quieter machine, a higher --opprof-runs or a wider tolerance"
    )
    return replace(found, verdict="inconclusive", remark=remark, open=True)


def _unless_slower_outside(evidence: Evidence, found: Comparison) -> Comparison:
    """Pairs cannot see what slows both sides, but this machine's stored samples can."""
    if not (evidence.baseline and evidence.baseline.samples) or found.tolerance is None:
        return found
    metric, stored = found.metric, evidence.baseline.samples
    if metric == "mean_us":  # the stored samples may lack it, and the median shows it as well
        return found
    stored_us = median_us(stored, metric)
    fastest_us = min(min(steps_us(one, metric)) for one in found.new + found.old)
    if fastest_us < _SLOWER_OUTSIDE * stored_us:
        return found
    remark = (
        f"; the baseline's own code took {format_us(stored_us)} when it was recorded, so something "
        "outside the repository has slowed both. Look at the machine, its settings and the data"
    )
    far = math.log(fastest_us / stored_us) > max(limits.FAR_PAST_NOISE, math.log1p(found.tolerance))
    verdict: Verdict = "not_compared" if far else "inconclusive"
    return replace(
        found, verdict=verdict, remark=remark, open=len(evidence.pairs) < 2, outdated=True
    )
