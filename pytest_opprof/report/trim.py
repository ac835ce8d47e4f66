"""Cuts a trace down to what a report can carry, and says what was left out."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from msgspec.structs import replace

from pytest_opprof.trace.model import DEVICE_WORK, Event, Kind, Trace


def step_finder(trace: Trace) -> Callable[[Event], int]:
    """Gives an event's step, from 0. Device work goes by its launch, since it may run late."""
    boundaries_ns = _later_step_starts_ns(trace)
    launched_ns = {
        event.correlation: event.start_ns
        for event in trace.events
        if event.kind is Kind.LAUNCH and event.correlation
    }

    def step_of(event: Event) -> int:
        launch = event.correlation if event.kind in DEVICE_WORK else 0
        return bisect_right(boundaries_ns, launched_ns.get(launch, event.start_ns))

    return step_of


def first_steps(trace: Trace, max_events: int) -> Trace:
    """As many whole steps as fit, and at least one."""
    if len(trace.events) <= max_events:
        return trace
    boundaries_ns = _later_step_starts_ns(trace)
    steps = list(map(step_finder(trace), trace.events))
    sizes = [0] * (len(boundaries_ns) + 1)
    for step in steps:
        sizes[step] += 1
    kept = max(bisect_right(list(accumulate(sizes)), max_events), 1)
    if kept == len(sizes):
        return trace
    events = [event for event, step in zip(trace.events, steps, strict=True) if step < kept]
    left_out = len(trace.events) - len(events)
    return replace(
        trace,
        events=events,
        allocations=[block for block in trace.allocations if block.at_ns < boundaries_ns[kept - 1]],
        notes=[
            *trace.notes,
            f"Only the first {kept} of {len(sizes)} steps: {left_out:,} events are left out.",
        ],
    )


def longest_events(trace: Trace, max_events: int) -> Trace:
    """A caller outlasts what it calls, so the longest events still nest."""
    events, allocations, notes = trace.events, trace.allocations, list(trace.notes)
    if len(events) > max_events:
        notes.append(f"Only the longest {max_events:,} of {len(events):,} events.")
        events = heapq.nlargest(max_events, events, key=lambda event: event.dur_ns)
    if len(allocations) > max_events:
        notes.append(f"The download leaves out the {len(allocations):,} memory events.")
        allocations = []
    return replace(trace, events=events, allocations=allocations, notes=notes)


def _later_step_starts_ns(trace: Trace) -> list[int]:
    return sorted({event.start_ns for event in trace.events if event.kind is Kind.STEP})[1:]
