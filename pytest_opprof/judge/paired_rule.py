"""Is it slower than the old code, run in turns with it?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pytest_opprof.judge import limits
from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.estimators import (
    Estimate,
    Noise,
    Score,
    mean_of,
    median_score,
    ratio_score,
    spread_between,
)
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Verdict
from pytest_opprof.judge.rule import Interval, classify, paying_for_looks
from pytest_opprof.judge.stored_rule import machine_was_busy
from pytest_opprof.model.timing import Pair, is_busy_time, median_us, steps_us
from pytest_opprof.model.units import format_us, plural

# Where the estimate of the noise between pairs starts: memory layout makes them differ by 2% to 3%
# on a shared Xeon. It counts as five pairs, so that real ones soon outweigh it.
PAIR_NOISE = Noise(prior=0.025, weight=5)
_DEVICE_NOISE = Noise(prior=0.005, weight=5)  # a recorded V100's steps differ by 0.14%
# To pass a test, no more than this share of the tolerance is assumed, or one pair never could.
_ASSUMED_SHARE = 0.25
_SLOWER_OUTSIDE = 2  # a shared core's fastest rounds seldom fall this far behind

_FEWEST_TURNS = 6  # of a slow step
_TURNS = 12  # fewer say too little about their own spread
# Setting a pair up costs about as much as 30 short turns, so past this a new pair tells more.
_MOST_TURNS = 80
_TURNS_LIMIT_S = 0.2  # of steps, on the slower side


def estimate_pairs(pairs: Sequence[Pair], metric: str, limit: float) -> Estimate:
    """error² = (between pairs² + 1.57 * between turns² / turns) / pairs"""
    scores = [ratio_score(pair, metric) for pair in pairs]
    noise = _DEVICE_NOISE if is_busy_time(pairs[0].new, metric) else PAIR_NOISE
    if abs(fmean(score.value for score in scores)) <= limit:
        noise = replace(noise, prior=min(noise.prior, _ASSUMED_SHARE * limit))
    return mean_of(scores, noise)


def has_enough_turns(
    limit: float, earlier: Sequence[Score], ratios: Sequence[float], spent_s: float
) -> bool:
    """More turns help until their noise is below that between pairs, or below what matters."""
    if len(ratios) < _FEWEST_TURNS:
        return False
    if spent_s > _TURNS_LIMIT_S or len(ratios) >= _MOST_TURNS:
        return True
    if len(ratios) < _TURNS:
        return False
    score, assumed = median_score(ratios), _ASSUMED_SHARE * limit
    plainly_within = score.error < assumed and abs(score.value) < limit / 2
    if plainly_within and not earlier:
        return True
    return score.error < max(spread_between(earlier), assumed) / 2


def compare_pairs(
    evidence: Evidence, rules: Rules, metric: str, tolerance: float | None
) -> Comparison:
    limit, taken = math.inf if tolerance is None else math.log1p(tolerance), len(evidence.pairs)
    pairs = evidence.pairs[1:] or evidence.pairs  # the one that raised the suspicion is no proof
    estimate = estimate_pairs(pairs, metric, limit)
    last = limits.is_last_look(evidence, rules, suspect=estimate.value > limit / 2)
    interval = paying_for_looks(estimate, limit, limits.tail(rules, taken, last=last))
    interval = _taking_in_each_root(interval, pairs, metric)
    new, old = [pair.new for pair in pairs], [pair.old for pair in pairs]
    # Turns cancel the machine's state and two medians do not, so the ratio gives the old time.
    baseline_us = median_us(new, metric) / math.exp(estimate.value)
    found = Comparison(
        metric, tolerance, estimate.value, interval, new, old, baseline_us, paired=True
    )

    answer = classify(interval, limit)
    is_confirmed = last or limits.are_enough_to_confirm(pairs)
    confirmed = f", {limits.confirmation(taken, 'pair', 'pairs')}"
    if answer == "regressed" and is_confirmed:
        return replace(found, verdict=answer, remark=confirmed)
    if answer == "improved" and is_confirmed:
        return _unless_slower_outside(evidence, replace(found, verdict=answer, remark=confirmed))
    if answer in ("unchanged", "improved"):
        # Sides that ran one after the other may have met the machine in different states.
        is_unsure = estimate.value < -limit or (taken == 1 and not pairs[0].in_turns)
        return _unless_slower_outside(evidence, replace(found, open=is_unsure and not last))

    if why := limits.why_no_more(evidence):
        lowest = min(ratio_score(pair, metric).value for pair in pairs)
        far = lowest > max(limits.FAR_PAST_NOISE, limit)
        verdict: Verdict = "regressed" if far else "not_compared"
        return replace(found, verdict=verdict, remark=f", unconfirmed: {why}")
    remark = (
        f"; {plural(taken, 'pair')} cannot tell whether that is within "
        f"{tolerance:.0%}. Try a quieter machine, a higher --opprof-runs or a wider tolerance"
    )
    return replace(found, verdict="inconclusive", remark=remark, open=not last)


def _taking_in_each_root(interval: Interval, pairs: Sequence[Pair], metric: str) -> Interval:
    """Forks of one root can share an accident of layout, which no number of them averages out."""
    means = [
        fmean(ratio_score(pair, metric).value for pair in pairs if pair.root == root)
        for root in {pair.root for pair in pairs}
    ]
    return Interval(min(interval.low, *means), max(interval.high, *means))


def _unless_slower_outside(evidence: Evidence, found: Comparison) -> Comparison:
    """Pairs cannot see what slows both sides, but this machine's stored samples can."""
    if not (evidence.baseline and evidence.baseline.samples) or found.tolerance is None:
        return found
    if evidence.upgrades:  # then the stored samples are judged in full
        return found
    metric, stored = found.metric, evidence.baseline.samples
    if metric == "mean_us":  # the stored samples may lack it, and the median shows it as well
        return found
    stored_us = median_us(stored, metric)
    fastest_us = min(min(steps_us(sample, metric)) for sample in found.new + found.old)
    if fastest_us < _SLOWER_OUTSIDE * stored_us:
        return found
    remark = (
        f"; the old code took {format_us(stored_us)} when it was recorded, so something "
        "outside the repository has slowed both. Look at the machine, its settings and the data"
    )
    far = math.log(fastest_us / stored_us) > max(limits.FAR_PAST_NOISE, math.log1p(found.tolerance))
    # A short turn seldom loses its core, so the first process shows the load better.
    is_loaded = machine_was_busy(evidence.record.samples) or machine_was_busy(found.new + found.old)
    is_noise = is_loaded and not is_busy_time(stored[0], metric)
    verdict: Verdict = "not_compared" if far and not is_noise else "inconclusive"
    return replace(
        found, verdict=verdict, remark=remark, open=len(evidence.pairs) < 2, outdated=True
    )
