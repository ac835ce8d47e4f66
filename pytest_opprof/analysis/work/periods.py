"""Finds the pattern in the counts of consecutive steps."""

from __future__ import annotations

from collections.abc import Sequence

_FEWEST_REPEATS = 3  # two rare random steps can look like a period, and three almost never do


def find_period(values: Sequence[object]) -> int | None:
    """After how many steps the values repeat exactly: 1 if all are equal."""
    periods = range(1, len(values) // _FEWEST_REPEATS + 1)
    return next((steps for steps in periods if values[steps:] == values[:-steps]), None)
