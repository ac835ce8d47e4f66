"""The one rule for "is it slower?". Pairs, stored samples, budgets and compile time all end here.

Each of those turns its samples into an interval of log ratios. That interval alone decides, and it
is the one that is printed.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from pytest_opprof.judge.estimators import Estimate

Answer = Literal["regressed", "improved", "unchanged", "inconclusive"]


class Interval(NamedTuple):
    low: float
    high: float


def classify(interval: Interval, limit: float) -> Answer:
    """`limit` is the log of the ratio that is tolerated."""
    if interval.low > limit:
        return "regressed"
    if interval.high < -limit:
        return "improved"
    return "unchanged" if interval.high <= limit else "inconclusive"


def paying_for_looks(estimate: Estimate, limit: float, tail: float) -> Interval:
    """The 90% interval, widened where it would claim a change that `tail` cannot rule out as noise.

    A run has many tests and looks at each many times, so one of those intervals will be wrong.
    """
    (low, high), (surely_above, surely_below) = estimate.interval, estimate.bounds(tail)
    if low > limit >= surely_above + limit:
        low = max(surely_above + limit, 0.0)
    if high < -limit <= surely_below - limit:
        high = min(surely_below - limit, 0.0)
    return Interval(low, high)
