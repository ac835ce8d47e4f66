"""A trace on its way to the report: cut down to what that can carry, and packed into bytes."""

from __future__ import annotations

import heapq
import math
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import msgspec
from msgspec.structs import replace

from pytest_opprof.traces.events import DEVICE_WORK, Allocation, Event, Kind, Lane, Trace


def join(cycles: Sequence[Trace]) -> Trace:
    """Several profiler cycles on one time axis."""
    if len(cycles) == 1:
        return cycles[0]
    whole = replace(cycles[0], lanes=[], events=[], allocations=[])
    index: dict[Lane, int] = {}
    for cycle in cycles:
        lanes = [index.setdefault(lane, len(index)) for lane in cycle.lanes]
        whole.events += [replace(event, lane=lanes[event.lane]) for event in cycle.events]
        whole.allocations += [replace(block, lane=lanes[block.lane]) for block in cycle.allocations]
    whole.lanes = list(index)
    return whole


def pack(trace: Trace) -> bytes:
    # A scalar argument may be something that msgpack lacks, such as a complex number.
    return zlib.compress(msgspec.msgpack.encode(trace, enc_hook=repr), 1)


def unpack(data: bytes) -> Trace:
    return msgspec.msgpack.decode(zlib.decompress(data), type=Trace)


_MOST_SENT_EVENTS = 400_000
_LAUNCHED = DEVICE_WORK | {Kind.COLLECTIVE}
_DETAIL = (Kind.OP, Kind.PYTHON, Kind.OTHER)


def trim(trace: Trace) -> Trace:
    """What is worth sending to the controller. Device work stays whole, for the findings."""
    trace = merged_allocations(first_steps(trace, _MOST_SENT_EVENTS), _MOST_SENT_EVENTS)
    detail = [event for event in trace.events if event.kind in _DETAIL]
    if len(detail) <= _MOST_SENT_EVENTS:
        return trace
    short = longest_events(replace(trace, events=detail), _MOST_SENT_EVENTS)
    rest = [event for event in trace.events if event.kind not in _DETAIL]
    return replace(short, events=short.events + rest, has_all_detail=False)


def step_finder(trace: Trace) -> Callable[[Event], int]:
    """Gives an event's step, from 0. Device work goes by its launch, since it may run late."""
    boundaries_ns = _later_step_starts_ns(trace)
    launched_ns = {
        event.correlation: event.start_ns
        for event in trace.events
        if event.kind is Kind.LAUNCH and event.correlation
    }

    def step_of(event: Event) -> int:
        launch = event.correlation if event.kind in _LAUNCHED else 0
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
    if len(trace.events) <= max_events:
        return trace
    note = f"Only the longest {max_events:,} of {len(trace.events):,} events."
    events = heapq.nlargest(max_events, trace.events, key=lambda event: event.dur_ns)
    return replace(trace, events=events, notes=[*trace.notes, note])


def merged_allocations(trace: Trace, max_events: int) -> Trace:
    """Fewer allocations, whose running sum has the same peaks and troughs."""
    if len(trace.allocations) <= max_events:
        return trace
    stride = math.ceil(3 * len(trace.allocations) / max_events)
    in_order = sorted(trace.allocations, key=lambda block: block.at_ns)
    merged = [
        block
        for on_device in (False, True)
        for block in _extremes([b for b in in_order if b.on_device == on_device], stride)
    ]
    note = f"{len(in_order):,} memory events are merged into {len(merged):,}, keeping the peaks."
    return replace(trace, allocations=merged, notes=[*trace.notes, note])


def _extremes(blocks: list[Allocation], stride: int) -> Iterator[Allocation]:
    """From each run of blocks: the lowest, the highest and the last total."""
    held = list(accumulate(block.size_bytes for block in blocks))
    before_bytes = 0
    for first in range(0, len(held), stride):
        run = range(first, min(first + stride, len(held)))
        kept = {min(run, key=held.__getitem__), max(run, key=held.__getitem__), run[-1]}
        for index in sorted(kept):
            yield replace(blocks[index], size_bytes=held[index] - before_bytes)
            before_bytes = held[index]


def _later_step_starts_ns(trace: Trace) -> list[int]:
    return sorted({event.start_ns for event in trace.events if event.kind is Kind.STEP})[1:]
