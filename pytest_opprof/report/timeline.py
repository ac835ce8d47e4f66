"""Packs traces for the viewer.

A trace is embedded once, as the rows of the Chrome trace that the reader can download. The viewer
draws those same rows, with a layout worked out here: lanes, depths and idle gaps.
"""

from __future__ import annotations

import base64
import gzip
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from markupsafe import Markup

from pytest_opprof.analysis.lanes.findings import Finding, find_findings
from pytest_opprof.analysis.lanes.swimlanes import Swimlanes, analyse
from pytest_opprof.analysis.work.steps import split_steps
from pytest_opprof.report.columns import to_columns
from pytest_opprof.report.privacy import HomeHider
from pytest_opprof.report.trim import first_steps, longest_events, merged_allocations, step_finder
from pytest_opprof.trace.chrome import chrome_opening, chrome_rows, origin_ns, slice_order
from pytest_opprof.trace.model import DEVICE_WORK, Event, Trace

MAX_EVENTS = 200_000
# The worst results come first, so they get the room. Later traces are kept short.
MAX_TIMELINE_BYTES = 30_000_000
MAX_EVENTS_WHEN_FULL = 2_000

_Span = tuple[int, int]  # start and duration


class Packed(NamedTuple):
    label: str
    notes: list[str]
    data: Markup  # JSON, gzipped, in base64
    swimlanes: Swimlanes | None
    findings: list[Finding]


class TimelinePacker:
    """Packs one report's traces, and keeps count of the room that they take."""

    def __init__(self, hider: HomeHider) -> None:
        self._hider = hider
        self._used_bytes = 0

    def pack(self, label: str, trace: Trace) -> Packed:
        max_events = MAX_EVENTS if self._used_bytes < MAX_TIMELINE_BYTES else MAX_EVENTS_WHEN_FULL
        steps = first_steps(trace, max_events)
        trimmed = merged_allocations(longest_events(steps, max_events), max_events)
        shown = self._hider.trace(trimmed)
        content = {
            "opening": chrome_opening(shown),
            "columns": to_columns(chrome_rows(shown)),
            **_layout(shown, steps, max_events),
        }
        text = json.dumps(content, separators=(",", ":"))
        data = base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
        self._used_bytes += len(data)
        swimlanes = _swimlanes(trace)
        findings = find_findings(swimlanes) if swimlanes else []
        return Packed(label, shown.notes, Markup(data), swimlanes, findings)


def _swimlanes(trace: Trace) -> Swimlanes | None:
    """Of one step, where the pauses between steps are the recorder's own."""
    if trace.device == "cpu":
        return None
    steps = split_steps(trace) if trace.steps_apart else []
    return analyse(trace, steps[len(steps) // 2].device if steps else None)


def _layout(shown: Trace, whole: Trace, max_gaps: int) -> dict[str, Any]:
    """Gaps come from the `whole` steps: a kernel that is left out is not idle time."""
    origin = origin_ns(shown)
    events = slice_order(shown)
    slices = Counter(event.lane for event in events)
    gaps = _idle_gaps(whole)
    longest = heapq.nlargest(max_gaps, ((dur, start, lane) for lane, (start, dur) in gaps))
    shown_gaps = defaultdict(list)
    for dur_ns, start_ns, lane in sorted(longest, key=lambda gap: gap[1]):
        shown_gaps[lane].append((start_ns - origin, dur_ns))
    return {
        "lanes": [
            {
                "process": lane.process,
                "name": lane.name,
                "onDevice": lane.on_device,
                "slices": slices[index],
                "gapsNs": shown_gaps[index],
            }
            for index, lane in enumerate(shown.lanes)
        ],
        "depths": list(_depths(events)),
    }


def _depths(events: list[Event]) -> Iterator[int]:
    """The topmost free row: the nesting depth, and a row of its own for a partial overlap."""
    for _, lane in groupby(events, key=lambda event: event.lane):
        occupied: list[tuple[int, int]] = []  # a heap of (end, depth)
        free: list[int] = []
        for event in lane:
            while occupied and occupied[0][0] <= event.start_ns:
                heapq.heappush(free, heapq.heappop(occupied)[1])
            depth = heapq.heappop(free) if free else len(occupied)
            heapq.heappush(occupied, (event.end_ns, depth))
            yield depth


def _idle_gaps(trace: Trace) -> Iterator[tuple[int, _Span]]:
    """Each lane's pauses in device work."""
    step_of = step_finder(trace) if trace.steps_apart else lambda event: 0
    work = (event for event in trace.events if event.kind in DEVICE_WORK)
    last: dict[int, Event] = {}  # by lane, the event that ends last so far
    for event in sorted(work, key=lambda event: event.start_ns):
        before = last.setdefault(event.lane, event)
        if event.start_ns > before.end_ns and step_of(event) == step_of(before):
            yield event.lane, (before.end_ns, event.start_ns - before.end_ns)
        if event.end_ns > before.end_ns:
            last[event.lane] = event
