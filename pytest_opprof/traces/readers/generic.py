"""Any other Chrome trace. Nothing marks a device, so the user chooses its lanes."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from pytest_opprof.traces.events import Kind, Lane, Trace
from pytest_opprof.traces.readers.chrome_rows import BadTrace
from pytest_opprof.traces.readers.collect import Collected


def finish(found: Collected, patterns: Sequence[str]) -> Trace:
    trace = found.trace
    trace.lanes = found.named_lanes()
    for event in trace.events:
        event.kind = Kind.OTHER if patterns else Kind.OP
    trace.may_be_truncated, trace.damage = not found.closed, found.damage(lambda *_: True)
    if not found.closed:
        trace.notes.append("The list of events has no closing bracket; the file may be truncated.")
    if not patterns:
        trace.notes.append(
            "Nothing marks a device in this trace. To count some lanes' events as kernels, choose "
            "them with --lanes, or lanes= in a test."
        )
        return trace
    for pattern in patterns:
        if not any(_matches(lane, pattern) for lane in trace.lanes):
            titles = ", ".join(repr(lane.title) for lane in trace.lanes[:12])
            raise BadTrace(f"no lane matches {pattern!r}; it has {titles}")
    trace.lanes = [
        replace(lane, on_device=any(_matches(lane, pattern) for pattern in patterns))
        for lane in trace.lanes
    ]
    trace.device, trace.lanes_are_cores = "device", True
    trace.damage = found.damage(lambda lane, _: trace.lanes[lane].on_device)
    busy_until_ns: dict[int, int] = {}
    for event in sorted(trace.events, key=lambda event: (event.start_ns, -event.dur_ns)):
        until_ns = busy_until_ns.get(event.lane)
        # An event inside another is a part of it, and would count twice.
        if trace.lanes[event.lane].on_device and (
            until_ns is None or event.end_ns > until_ns or event.start_ns >= until_ns
        ):
            event.kind, busy_until_ns[event.lane] = Kind.KERNEL, event.end_ns
    return trace


def _matches(lane: Lane, pattern: str) -> bool:
    names = (lane.title, lane.name, lane.process)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
