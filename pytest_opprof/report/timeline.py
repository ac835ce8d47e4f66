"""Packs traces for the viewer.

Rows differ mostly in their numbers. Without those they fall into a few forms, each stored once, so
the browser parses a fraction of the text. The file is still the one that `to_chrome` lays out.

A trace is embedded once, as the rows of the Chrome trace that the reader can download. The viewer
draws those same rows, with a layout worked out here: lanes, depths and idle gaps.
"""

from __future__ import annotations

import base64
import gzip
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from markupsafe import Markup

from pytest_opprof.count.steps import split_steps
from pytest_opprof.lanes.findings import Finding, find_findings
from pytest_opprof.lanes.swimlanes import (
    Bubble,
    Overlap,
    Swimlanes,
    analyse,
    device_tasks,
    total_by_cause_ns,
)
from pytest_opprof.report.privacy import HomeHider
from pytest_opprof.report.timeline_links import Calls, index_calls
from pytest_opprof.traces.chrome import chrome_opening, chrome_rows, origin_ns, slice_order
from pytest_opprof.traces.events import DEVICE_WORK, Event, Lane, Trace
from pytest_opprof.traces.packing import (
    first_steps,
    longest_events,
    merged_allocations,
    step_finder,
)

_TIMES: tuple[str, ...] = ("ts", "dur")  # stored as whole nanoseconds
# JavaScript must hold the difference of two of them exactly.
_MAX_NUMBER = 2**52


def to_columns(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Takes the rows apart. A column's name is its key, after a dot if it lies in `args`."""
    forms: dict[str, int] = {}
    form_of = []
    columns: dict[str, list[int]] = defaultdict(lambda: [0])
    for row in rows:
        numbers = {key: round(row.pop(key) * 1000) for key in _TIMES if key in row}
        if "id" in row and _fits(row["id"]):
            numbers["id"] = row.pop("id")
        args = row.get("args", {})
        numbers.update({f".{key}": args.pop(key) for key in list(args) if _fits(args[key])})
        form_of.append(forms.setdefault(json.dumps([row, list(numbers)]), len(forms)))
        for name, number in numbers.items():
            columns[name].append(number)
    return {
        "forms": [json.loads(form) for form in forms],
        "formOf": form_of,
        "deltas": {
            name: [after - before for before, after in pairwise(numbers)]
            for name, numbers in columns.items()
        },
    }


def _fits(value: object) -> bool:
    return type(value) is int and abs(value) < _MAX_NUMBER


MAX_EVENTS = 200_000
# The worst results come first, so they get the room. Later traces are kept short.
MAX_TIMELINE_BYTES = 30_000_000
MAX_EVENTS_WHEN_FULL = 2_000


class Shown(NamedTuple):
    """A trace in a timeline."""

    label: str
    trace: Trace
    clock: str = ""  # traces that name the same one keep their places in time...
    zero_ns: int = 0  # ...from this moment of their own
    explained: bool = True  # its findings and lanes are listed
    sharing: int = 1  # how many traces share one's room


class LaneFigures(NamedTuple):
    lane: Lane
    tasks: int
    busy_ns: int
    utilisation: float
    idle_ns: list[int]  # by cause


class Packed(NamedTuple):
    """It holds no event, so that a trace can go once it is packed."""

    label: str
    notes: list[str]
    data: Markup  # JSON, gzipped, in base64
    calls: Calls | None  # for the tables' links, if the tables are about this trace
    overlap: Overlap | None = None
    lanes: tuple[LaneFigures, ...] = ()
    findings: tuple[Finding, ...] = ()


class TimelinePacker:
    """Packs one report's traces, and keeps count of the room that they take."""

    def __init__(self, hider: HomeHider) -> None:
        self._hider = hider
        self._used_bytes = 0

    def pack(self, given: Shown | tuple[str, Trace]) -> Packed:
        label, trace, clock, zero_ns, explained, sharing = Shown(*given)
        max_events = max(MAX_EVENTS // sharing, min(MAX_EVENTS, MAX_EVENTS_WHEN_FULL))
        if self._used_bytes >= MAX_TIMELINE_BYTES:
            max_events = MAX_EVENTS_WHEN_FULL
        steps = first_steps(trace, max_events)
        trimmed = merged_allocations(longest_events(steps, max_events), max_events)
        shown = self._hider.trace(trimmed)
        content = {
            "opening": chrome_opening(shown),
            "columns": to_columns(chrome_rows(shown)),
            "clock": clock,
            "offsetNs": origin_ns(shown) - zero_ns if clock and shown.events else 0,
            "explained": explained,
            **self._layout(shown, steps, max_events),
        }
        text = json.dumps(content, separators=(",", ":"))
        data = base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
        self._used_bytes += len(data)
        packed = Packed(label, shown.notes, Markup(data), index_calls(shown) if explained else None)
        if not (swimlanes := _swimlanes(trace) if explained else None):
            return packed
        lanes = tuple(
            LaneFigures(use.lane, len(use.work), use.busy_ns, use.utilisation, idle_ns)
            for use in swimlanes.lanes
            for idle_ns in [list(total_by_cause_ns(use.bubbles).values())]
        )
        findings = tuple(find_findings(swimlanes))
        return packed._replace(overlap=swimlanes.overlap, lanes=lanes, findings=findings)

    def _layout(self, shown: Trace, whole: Trace, max_gaps: int) -> dict[str, Any]:
        """Gaps come from the `whole` steps: a kernel that is left out is not idle time."""
        origin = origin_ns(shown)
        events = slice_order(shown)
        slices = Counter(event.lane for event in events)
        gaps: list[Bubble] = []
        stalls: dict[str, list[Bubble]] = defaultdict(list)
        for swimlanes in _by_step(whole):
            gaps += [bubble for use in swimlanes.lanes for bubble in use.bubbles]
            for device, bubbles in swimlanes.stalls_by_unit.items():
                stalls[device] += bubbles
        by_lane = defaultdict(list)
        for bubble in _longest(gaps, max_gaps):
            by_lane[bubble.before.lane].append(bubble)
        # A core's or an only stream's gaps are the device's own.
        if whole.lanes_are_cores or len({task.lane for task in device_tasks(whole)}) < 2:
            stalls.clear()
        return {
            "lanes": [
                {
                    "process": lane.process,
                    "name": lane.name,
                    "onDevice": lane.on_device,
                    "slices": slices[index],
                    "gapsNs": _gaps_ns(by_lane[index], origin),
                }
                for index, lane in enumerate(shown.lanes)
            ],
            "devices": [
                {
                    "process": self._hider.text(device),
                    "gapsNs": _gaps_ns(_longest(bubbles, max_gaps), origin),
                }
                for device, bubbles in stalls.items()
            ],
            "depths": list(_depths(events)),
        }


def _swimlanes(trace: Trace) -> Swimlanes | None:
    """Of one step, where the pauses between steps are the recorder's own."""
    if trace.device == "cpu":
        return None
    if not (steps := split_steps(trace) if trace.steps_apart else []):
        return analyse(trace)
    middle = steps[len(steps) // 2]
    return analyse(trace, [*middle.device, *middle.collectives])


def _by_step(trace: Trace) -> Iterator[Swimlanes]:
    """One for each step if the pauses between steps are the recorder's own, or else one in all."""
    step_of = step_finder(trace) if trace.steps_apart else lambda event: 0
    tasks = defaultdict(list)
    for task in device_tasks(trace):
        tasks[step_of(task)].append(task)
    for own in tasks.values():
        if any(task.kind in DEVICE_WORK for task in own) and (swimlanes := analyse(trace, own)):
            yield swimlanes


def _longest(bubbles: Iterable[Bubble], most: int) -> list[Bubble]:
    return heapq.nlargest(most, bubbles, key=lambda bubble: bubble.dur_ns)


def _gaps_ns(bubbles: list[Bubble], origin: int) -> list[tuple[int, ...]]:
    """The start, then the time by cause, in the order in which they pass."""
    return sorted(
        (
            bubble.before.start_ns - bubble.dur_ns - origin,
            bubble.host_late_ns,
            bubble.other_lane_ns,
            bubble.launch_gap_ns,
            bubble.unknown_ns,
        )
        for bubble in bubbles
    )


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
