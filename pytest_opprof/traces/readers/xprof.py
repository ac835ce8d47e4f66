"""XProf's Chrome export, as JAX and TensorFlow write it: one process for each device.

A GPU's work is on its "Stream #N" lines, and a TPU's on "XLA Ops". The device's other lines show
the same time again, by module, scope or source line, and are ignored. So are the host's launches.
"""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec.structs import replace

from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Lane, Trace
from pytest_opprof.traces.intervals import Finder, span_ns
from pytest_opprof.traces.readers.collect import Collected

# A profile of several hosts puts the host's name first.
_DEVICE = re.compile(r"/device:(GPU|TPU):\d+")


def recognises(found: Collected) -> bool:
    return bool(_working_lanes(found))


def _working_lanes(found: Collected) -> dict[tuple[str, str], str]:
    """The type of device, by pid and tid."""
    streams, operations = {}, {}
    for place, name in found.thread_names.items():
        if device := _DEVICE.search(found.process_names.get(place[0], "")):
            if name.startswith("Stream #"):
                streams[place] = device[1]
            elif name == "XLA Ops":
                operations[place] = device[1]
    with_streams = {pid for pid, _ in streams}
    return streams | {at: device for at, device in operations.items() if at[0] not in with_streams}


def finish(found: Collected) -> Trace:
    found.require_closed()
    trace, places, working = found.trace, list(found.places), _working_lanes(found)
    pids = {pid for pid, _ in working}
    trace.device = "cuda" if "GPU" in working.values() else "tpu"
    trace.lanes = [
        replace(lane, on_device=place in working)
        for lane, place in zip(found.named_lanes(), places, strict=True)
    ]
    trace.damage = found.damage(lambda lane, _: places[lane] in working)
    by_lane: dict[int, list[Event]] = defaultdict(list)
    for event in sorted(trace.events, key=lambda event: (event.start_ns, -event.dur_ns)):
        event.kind = Kind.OTHER
        by_lane[event.lane].append(event)
    trace.events = []
    work: dict[str, list[Event]] = defaultdict(list)
    steps: dict[str, list[Event]] = defaultdict(list)
    for lane, events in by_lane.items():
        pid, name = places[lane][0], trace.lanes[lane].name
        if places[lane] in working:
            work[pid] += _innermost(events) if name == "XLA Ops" else events
        elif pid not in pids:
            trace.events += events
        elif name == "Steps":
            steps[pid] += events
    for events in work.values():
        for event in events:
            event.kind = _kind(event.name)
        trace.events += events
    _add_steps(trace, steps, work)
    return trace


def _kind(name: str) -> Kind:
    if name.startswith("Memcpy"):
        return Kind.COPY
    return Kind.FILL if name.startswith("Memset") else Kind.KERNEL


def _innermost(events: list[Event]) -> list[Event]:
    """A loop, a branch or a call spans the operations that it runs, and the pauses between them."""
    return [
        event
        for event, after in zip(events, [*events[1:], None], strict=True)
        if after is None or after.start_ns >= event.end_ns or after.end_ns > event.end_ns
    ]


def _add_steps(trace: Trace, steps: dict[str, list[Event]], work: dict[str, list[Event]]) -> None:
    """Each device marks its own part of a step, under the same name."""
    parts: dict[str, list[Event]] = defaultdict(list)
    numbers: dict[str, int] = {}
    for pid, marks in steps.items():
        for mark in marks:
            parts[mark.name].append(mark)
            numbers.setdefault(mark.name, len(numbers) + 1)
        in_step = Finder((mark.start_ns, mark.end_ns) for mark in marks)
        for event in work.get(pid, ()):
            if (index := in_step.index(event.start_ns)) is not None:
                event.correlation = numbers[marks[index].name]
    if parts:
        trace.lanes.append(Lane("host", "steps"))
    for name, marks in parts.items():
        title, lane = f"{labels.PROFILER_STEP}{name}", len(trace.lanes) - 1
        start_ns = min(mark.start_ns for mark in marks)
        trace.events.append(Event(title, Kind.STEP, lane, start_ns, span_ns(marks), numbers[name]))
