"""Arithmetic on time intervals."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable

from pytest_opprof.traces.events import Event

Interval = tuple[int, int]


def union(events: Iterable[Event]) -> list[Interval]:
    """The times at which any of the events runs, sorted and disjoint."""
    merged: list[Interval] = []
    for start_ns, end_ns in sorted((e.start_ns, e.start_ns + e.dur_ns) for e in events):
        if not merged or start_ns > merged[-1][1]:
            merged.append((start_ns, end_ns))
        elif end_ns > merged[-1][1]:
            merged[-1] = (merged[-1][0], end_ns)
    return merged


def length_ns(intervals: Iterable[Interval]) -> int:
    return sum(end_ns - start_ns for start_ns, end_ns in intervals)


def span_ns(events: Collection[Event]) -> int:
    """From the first start to the last end."""
    return max(e.end_ns for e in events) - min(e.start_ns for e in events) if events else 0


class Finder:
    """Looks times up in sorted, disjoint intervals."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._intervals = list(intervals)
        self._starts_ns = [start_ns for start_ns, _ in self._intervals]

    def index(self, at_ns: int) -> int | None:
        index = bisect_right(self._starts_ns, at_ns) - 1
        return index if index >= 0 and at_ns <= self._intervals[index][1] else None
