"""Did the mean of a count grow, where steps differ?"""

from __future__ import annotations

import math
from statistics import fmean, stdev
from typing import NamedTuple

from pytest_opprof.analysis.work.periods import find_period
from pytest_opprof.judge.statistics import reach
from pytest_opprof.model.work import Count, Work

_TAIL = 1e-5  # for each count of each test, so that a thousand random tests stay quiet
_FEWEST_STEPS = 10  # fewer say too little about their spread


class Means(NamedTuple):
    old: float
    new: float
    doubt: float = 0.0  # how much of the growth may be chance


def compare_means(name: str, old: Work, new: Work) -> Means | None:
    """None where the steps are all alike, or one side's were not watched."""
    before, now = _values(name, old), _values(name, new)
    if not (old.watched_steps and new.watched_steps and (before or now)):
        return None
    old_period, new_period = _period(name, old), _period(name, new)
    if len(new_period) > old.watched_steps:  # the old side may have had it too
        return None
    if old_period and new_period:
        summary = max if name == "peak_bytes" else fmean
        return Means(summary(old_period), summary(new_period))
    # Step by step, which cancels whatever depends on the step's number, such as its item.
    steps = sorted(before.keys() & now.keys() if before and now else before or now)
    if len(steps) < _FEWEST_STEPS:
        return None
    olds = [before.get(step, old.counts[name].median) for step in steps]
    news = [now.get(step, new.counts[name].median) for step in steps]
    error = stdev(b - a for a, b in zip(olds, news, strict=True)) / math.sqrt(len(steps))
    return Means(fmean(olds), fmean(news), reach(error, len(steps) - 1, _TAIL))


def whole_range(name: str, work: Work) -> Count:
    """Over the scheduled steps and the later ones."""
    count, later = work.counts[name], [max(0, one) for one in _values(name, work).values()]
    return Count(min([count.low, *later]), count.median, max([count.high, *later]))


def _values(name: str, work: Work) -> dict[int, int]:
    series = work.series
    return dict(enumerate(series.counts.get(name, ()), series.first_step)) if series else {}


def _period(name: str, work: Work) -> list[int]:
    """One period's values, if they repeat."""
    values = list(_values(name, work).values())
    return values[: find_period(values) or 0] if values else [work.counts[name].median]
