"""From a process's raw readings to one number."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_opprof.judge.statistics import Score, median_score
from pytest_opprof.trace.timing import Timing, steps_us


def median_us(samples: Sequence[Timing], metric: str) -> float:
    return float(np.median([np.median(steps_us(sample, metric)) for sample in samples]))


def real_score(sample: Timing, metric: str) -> Score:
    return median_score(np.log(steps_us(sample, metric)))


def ratio_score(sample: Timing, other: Timing, metric: str) -> Score:
    """The log ratio of two samples whose rounds were taken in turns."""
    ours, theirs = np.log(steps_us(sample, metric)), np.log(steps_us(other, metric))
    count = min(len(ours), len(theirs))
    return median_score(ours[:count] - theirs[:count])


def comparable_scores(
    new: Sequence[Timing], old: Sequence[Timing], metric: str
) -> tuple[list[Score], list[Score]]:
    return [real_score(s, metric) for s in new], [real_score(s, metric) for s in old]
