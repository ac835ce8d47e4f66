"""Estimates of a log ratio, with the process as the unit of replication."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, quantiles, variance

# The quantile function behind scipy.stats.t, without that module's second of import time.
from scipy.special import stdtrit

from pytest_opprof.model.timing import Pair, Timing, is_uneven, steps_us

_TAIL = 0.05  # the reference promises a 90% interval
FEWEST_STEPS = 3  # fewer, as in many a trace file, have no quartiles
ASSUMED_SPREAD = 0.03  # for those: about how far single steps differ in recorded device traces
# For normal data, sigma is IQR / 1.349, and a median's error is 1.253 sigma / sqrt(n).
_MEDIAN_ERROR_PER_IQR = 0.929


@dataclass(frozen=True)
class Score:
    """One process's log time or log ratio, and its standard error within that process."""

    value: float
    error: float = 0.0


@dataclass(frozen=True)
class Noise:
    """What is assumed about spread, since a handful of processes say little about it."""

    prior: float  # standard deviation between processes
    weight: float  # how many degrees of freedom the prior is worth
    shared: float = 0.0  # what processes of one run have in common; more of them do not shrink it


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    freedom: float
    least_reach: float = 0.0  # no interval is narrower than Student's own

    def bounds(self, tail: float) -> tuple[float, float]:
        """Each is wrong with probability `tail`."""
        width = max(reach(self.error, self.freedom, tail), self.least_reach)
        return self.value - width, self.value + width

    @property
    def interval(self) -> tuple[float, float]:
        return self.bounds(_TAIL)


def time_score(sample: Timing, metric: str) -> Score:
    return median_score([math.log(time_us) for time_us in steps_us(sample, metric)])


def ratio_score(pair: Pair, metric: str) -> Score:
    sides = [steps_us(pair.new, metric), steps_us(pair.old, metric)]
    if metric != "mean_us" and is_uneven([pair.new]):  # its slow steps fall in other turns
        sides = [sorted(side) for side in sides]
    turns = zip(*sides, strict=False)
    return median_score([math.log(new_us / old_us) for new_us, old_us in turns])


def median_score(logs: Sequence[float]) -> Score:
    if len(logs) < FEWEST_STEPS:
        return Score(fmean(logs), max(ASSUMED_SPREAD, (max(logs) - min(logs)) / 2))
    low, middle, high = quantiles(logs, n=4, method="inclusive")
    return Score(middle, _MEDIAN_ERROR_PER_IQR * (high - low) / math.sqrt(len(logs)))


def spread_between(scores: Sequence[Score]) -> float:
    """How far processes differ, beyond what the noise within each explains."""
    if len(scores) < 2:
        return 0.0
    within = fmean(score.error**2 for score in scores)
    return math.sqrt(max(0.0, variance(score.value for score in scores) - within))


def mean_of(scores: Sequence[Score], noise: Noise) -> Estimate:
    return _estimate(_mean(scores), [scores], noise)


def difference(new: Sequence[Score], old: Sequence[Score], noise: Noise) -> Estimate:
    return _estimate(_mean(new) - _mean(old), [new, old], noise)


def _mean(scores: Sequence[Score]) -> float:
    return fmean(score.value for score in scores)


def _estimate(value: float, groups: Sequence[Sequence[Score]], noise: Noise) -> Estimate:
    squares = sum((score.value - _mean(group)) ** 2 for group in groups for score in group)
    own_freedom = sum(len(group) - 1 for group in groups)
    freedom = noise.weight + own_freedom
    # The prior is a floor: it props up a small observed spread, and never shrinks a large one.
    between = max(
        (noise.weight * noise.prior**2 + squares) / freedom, squares / max(own_freedom, 1)
    )
    squared_error = noise.shared**2
    for group in groups:
        within = fmean(score.error**2 for score in group)
        squared_error += max(between, within) / len(group)
    students_reach = 0.0
    if own_freedom >= 2:
        error = math.sqrt(squares / own_freedom * sum(1 / len(group) for group in groups))
        students_reach = reach(error, own_freedom, _TAIL)
    return Estimate(value, math.sqrt(squared_error), freedom, students_reach)


def reach(error: float, freedom: float, tail: float) -> float:
    return -float(stdtrit(freedom, tail)) * error
