"""From a process's raw readings to one number."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, median

import numpy as np

from pytest_opprof.judge.statistics import Score, median_score, quantiles
from pytest_opprof.model.timing import Timing, parts_of, steps_us

# Fewer steps than this, as in many a trace file, show nothing of their own spread.
FEWEST_STEPS = 3
ASSUMED_SPREAD = 0.03
CONTENDED_SHARE = 0.1
# Only a clock brings a third of the steps this close together on a contended core.
_PUNCTUAL = 0.0025


def median_us(samples: Sequence[Timing], metric: str) -> float:
    return median(median(steps_us(sample, metric)) for sample in samples)


def real_score(sample: Timing, metric: str) -> Score:
    return _score(np.log(steps_us(sample, metric)))


def ratio_score(sample: Timing, other: Timing, metric: str) -> Score:
    """The log ratio of two samples whose rounds were taken in turns."""
    ours, theirs = np.log(steps_us(sample, metric)), np.log(steps_us(other, metric))
    count = min(len(ours), len(theirs))
    return _score(ours[:count] - theirs[:count])


def _score(logs: np.ndarray) -> Score:
    score = median_score(logs)
    if len(logs) >= FEWEST_STEPS:
        return score
    return Score(score.value, max(score.error, ASSUMED_SPREAD))


def log_spread(values: Sequence[float] | np.ndarray) -> float:
    low, high = quantiles(np.log(values), (0.1, 0.9))
    return float(high - low)


def contention(samples: Sequence[Timing]) -> float:
    """The share of the time that was spent waiting for a core."""
    return fmean(
        sum(sum(part.delay_us) for part in parts) / sum(sum(part.wall_us) for part in parts)
        for parts in map(parts_of, samples)
    )


def may_read_too_low(samples: Sequence[Timing]) -> bool:
    """Whether taking out the wait for a core may have taken out part of the step.

    It is right for a step that needs a fixed amount of CPU, and makes its times steadier. A step
    that waits on a clock or a device goes on while it is off the core, and gets no steadier.
    """
    contended = [
        sample
        for sample in samples
        if np.median(np.divide(sample.delay_us, sample.wall_us)) > CONTENDED_SHARE
    ]
    if not contended:
        return False
    raw = np.concatenate([sample.wall_us for sample in contended])
    net = np.concatenate([steps_us(sample, "wall_us") for sample in contended])
    # Time slices of one length can steady a spin too, but it still ends on time more exactly.
    punctual = _densest_third_us(raw) < min(_PUNCTUAL * np.median(raw), _densest_third_us(net))
    return bool(punctual) or log_spread(net) >= 0.75 * log_spread(raw)


def _densest_third_us(times_us: np.ndarray) -> float:
    """The width of the narrowest range that holds a third of the times."""
    ordered, apart = np.sort(times_us), max(2, len(times_us) // 3)
    return float(min(ordered[apart:] - ordered[:-apart], default=np.inf))
