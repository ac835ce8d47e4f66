"""Estimates of a log ratio, with the process as the unit of replication."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

# The quantile function behind scipy.stats.t, without that module's second of import time.
from scipy.special import stdtrit

CONFIDENCE = 0.90  # two-sided, so each end on its own is a 95% bound
_TAIL = (1 - CONFIDENCE) / 2
_EARLY_TAIL = 0.01
_CORRELATION = 0.5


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
    shared: float  # what processes of one run have in common; more of them do not shrink it
    shared_part: float = 0.0  # and this much more of it, as a part of the variance between them


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    freedom: float
    least_reach: float = 0.0  # no interval is narrower
    bias: float = 0.0  # how much too high it may be besides its error; negative for too low

    def bounds(self, tail: float) -> tuple[float, float]:
        """Each is wrong with probability `tail`."""
        return self._around(_reach(self.error, self.freedom, tail))

    @property
    def interval(self) -> tuple[float, float]:
        return self._around(max(_reach(self.error, self.freedom, _TAIL), self.least_reach))

    def _around(self, reach: float) -> tuple[float, float]:
        return self.value - reach - max(self.bias, 0), self.value + reach - min(self.bias, 0)

    def stopped_early(self) -> Estimate:
        """Stopping on a large estimate picks the overestimates, so its interval must be wider."""
        reach = _reach(self.error, self.freedom, _EARLY_TAIL)
        return replace(self, least_reach=max(reach, self.least_reach))

    @property
    def ratio(self) -> float:
        return math.exp(self.value)

    @property
    def ratio_interval(self) -> tuple[float, float]:
        low, high = self.interval
        return math.exp(low), math.exp(high)


def quantiles(values: Sequence[float] | np.ndarray, shares: Sequence[float]) -> list[float]:
    """As np.quantile, which takes ten times as long on so few values."""
    ranks = [share * (len(values) - 1) for share in shares]
    return [float(one) for one in np.interp(ranks, np.arange(len(values)), np.sort(values))]


def median_score(logs: Sequence[float] | np.ndarray) -> Score:
    low, middle, high = quantiles(logs, (0.25, 0.5, 0.75))
    # For normal data: sigma is IQR / 1.349, and a median's error 1.253 sigma / sqrt(n).
    return Score(float(middle), float(0.929 * (high - low) / math.sqrt(len(logs))))


def mean_of(scores: Sequence[Score], noise: Noise) -> Estimate:
    return _estimate(_mean(scores), [scores], noise)


def difference(
    new: Sequence[Score], old: Sequence[Score], noise: Noise, doubt: float = 0.0
) -> Estimate:
    """`doubt` is the standard error of a correction that a whole side shares."""
    estimate = _estimate(_mean(new) - _mean(old), [new, old], noise)
    return replace(estimate, error=math.hypot(estimate.error, doubt))


def pooled(first: Estimate, second: Estimate) -> Estimate:
    """Two estimates from the same processes, whose errors are therefore partly one."""
    weight = second.error**2 / (first.error**2 + second.error**2)
    one, other = weight * first.error, (1 - weight) * second.error
    # If they lie more than two errors apart, those errors were too small.
    discord = abs(first.value - second.value) / math.hypot(first.error, second.error)
    return Estimate(
        weight * first.value + (1 - weight) * second.value,
        math.sqrt(one**2 + other**2 + 2 * _CORRELATION * one * other) * max(1, discord / 2),
        min(first.freedom, second.freedom),
    )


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
    variance = noise.shared**2 + noise.shared_part * between
    for group in groups:
        within = fmean(score.error**2 for score in group)
        variance += max(between, within) / len(group)
    students_reach = 0.0
    if own_freedom >= 2:
        error = math.sqrt(squares / own_freedom * sum(1 / len(group) for group in groups))
        students_reach = _reach(error, own_freedom, _TAIL)
    return Estimate(value, math.sqrt(variance), freedom, students_reach)


def _reach(error: float, freedom: float, tail: float) -> float:
    return -float(stdtrit(freedom, tail)) * error
