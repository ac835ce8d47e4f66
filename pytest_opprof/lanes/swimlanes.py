"""How well a device's lanes were used: utilisation, overlap, and what each pause waited for."""

from __future__ import annotations

import enum
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from pytest_opprof.lanes.communication import names_communication
from pytest_opprof.traces.events import DEVICE_WORK, Event, Kind, Lane, Trace
from pytest_opprof.traces.intervals import length_ns, span_ns, union

# A device takes a few microseconds to start a kernel that is already queued.
_LAUNCH_GAP_NS = 10_000
MOST_SCHEDULING_NS = 50_000  # a longer pause is not the cost of starting one task


class Cause(enum.Enum):
    HOST_LATE = "host_late"
    OTHER_LANE = "other_lane"
    LAUNCH_GAP = "launch_gap"
    UNKNOWN = "unknown"  # the trace lacks the launch, or what the launched task waited for


class Bubble(Struct, gc=False):
    before: Event  # the work that ends it
    host_late_ns: int
    other_lane_ns: int
    launch_gap_ns: int
    unknown_ns: int
    has_launch: bool

    @property
    def dur_ns(self) -> int:
        return self.host_late_ns + self.other_lane_ns + self.launch_gap_ns + self.unknown_ns


def find_bubbles(
    work: Iterable[Event], launches: Mapping[int, Event], ends_ns: Sequence[int]
) -> Iterator[Bubble]:
    """The pauses in `work`. `ends_ns` are the sorted ends of the work on all lanes."""
    free_ns = None
    for event in sorted(work, key=lambda event: event.start_ns):
        if free_ns is not None and event.start_ns > free_ns:
            yield _split(free_ns, event, launches.get(event.correlation), ends_ns)
        free_ns = event.end_ns if free_ns is None else max(free_ns, event.end_ns)


def total_by_cause_ns(bubbles: Sequence[Bubble]) -> dict[Cause, int]:
    return {cause: sum(map(attrgetter(f"{cause.value}_ns"), bubbles)) for cause in Cause}


def _split(free_ns: int, event: Event, launch: Event | None, ends_ns: Sequence[int]) -> Bubble:
    """The lane waits first for the launch, then for other lanes, then for the scheduler."""
    start_ns = event.start_ns
    launched_ns = min(max(free_ns, launch.end_ns), start_ns) if launch else free_ns
    ready_ns = launched_ns
    if event.ready_ns is not None:
        ready_ns = min(max(launched_ns, event.ready_ns), start_ns)
    elif start_ns - launched_ns > _LAUNCH_GAP_NS:
        # Work that starts just as another lane's ends was most likely waiting for it.
        last_ns = ends_ns[bisect_right(ends_ns, start_ns) - 1]
        if last_ns > launched_ns and start_ns - last_ns < last_ns - launched_ns:
            ready_ns = last_ns
    most_ns = MOST_SCHEDULING_NS if launch else _LAUNCH_GAP_NS
    known = event.ready_ns is not None or start_ns - ready_ns <= most_ns
    rest_ns = (start_ns - ready_ns, 0) if known else (0, start_ns - ready_ns)
    return Bubble(event, launched_ns - free_ns, ready_ns - launched_ns, *rest_ns, bool(launch))


class LaneUse(Struct):
    lane: Lane
    work: list[Event]
    busy_ns: int
    utilisation: float  # of the time from the device's first work to its last
    bubbles: list[Bubble]


class Overlap(Struct):
    """Times as unions. Exposed is the part during which no kernel computed."""

    compute_ns: int
    copy_ns: int
    communication_ns: int
    exposed_copy_ns: int
    exposed_communication_ns: int


class Swimlanes(Struct):
    lanes: list[LaneUse]
    overlap: Overlap
    # Each core's bubbles, or else each device's: a stream may rest while another works.
    stalls_by_unit: dict[str, list[Bubble]]
    working_ns: int  # summed over those cores or devices
    are_cores: bool
    end_to_end_ns: int  # from the first task's start to the last one's end

    @property
    def work(self) -> list[Event]:
        return [event for use in self.lanes for event in use.work]

    @property
    def utilisation(self) -> float:
        """As PyPTO has it: the tasks' summed time over that of all cores, idle ones included."""
        offered_ns = len(self.lanes) * self.end_to_end_ns
        return sum(event.dur_ns for event in self.work) / max(offered_ns, 1)

    @property
    def stalls(self) -> list[Bubble]:
        return [bubble for own in self.stalls_by_unit.values() for bubble in own]


def device_tasks(trace: Trace) -> list[Event]:
    return [e for e in trace.events if e.kind in DEVICE_WORK or e.kind is Kind.COLLECTIVE]


def analyse(trace: Trace, work: Iterable[Event] | None = None) -> Swimlanes | None:
    """Of `work`, or else of all the trace's device work. None if there is none."""
    if not (work := device_tasks(trace) if work is None else list(work)):
        return None
    launches = {e.correlation: e for e in trace.events if e.kind is Kind.LAUNCH and e.correlation}
    ends_ns = sorted(event.end_ns for event in work)
    whole_ns = span_ns(work) or 1
    by_lane, by_unit = defaultdict(list), defaultdict(list)
    units = [lane.title if trace.lanes_are_cores else lane.process for lane in trace.lanes]
    for event in work:
        by_lane[event.lane].append(event)
        if event.kind is not Kind.COLLECTIVE:
            by_unit[units[event.lane]].append(event)
    # Collectives are listed apart from the device that they keep busy.
    collectives = [event for event in work if event.kind is Kind.COLLECTIVE]
    for own in by_unit.values():
        own += collectives
    lanes = []
    for index, lane in enumerate(trace.lanes):
        own = by_lane.get(index, [])
        if own or (trace.lanes_are_cores and lane.on_device):
            busy_ns = length_ns(union(own))
            bubbles = list(find_bubbles(own, launches, ends_ns))
            lanes.append(LaneUse(lane, own, busy_ns, busy_ns / whole_ns, bubbles))
    lanes.sort(key=lambda use: (not use.work, _natural(use.lane.title)))
    return Swimlanes(
        lanes,
        _overlap(work),
        {unit: list(find_bubbles(own, launches, ends_ns)) for unit, own in by_unit.items()},
        sum(length_ns(union(own)) for own in by_unit.values()),
        trace.lanes_are_cores,
        span_ns(work),
    )


def describe_cores(lanes: Swimlanes) -> str:
    """With the two decimals that PyPTO prints, so that the figures can be compared by eye."""
    working = sum(bool(use.work) for use in lanes.lanes)
    return (
        f"end to end {lanes.end_to_end_ns / 1000:.2f} us, utilisation {lanes.utilisation:.2%}; "
        f"{working} of {len(lanes.lanes)} cores worked"
    )


def is_communication(event: Event) -> bool:
    return event.kind is Kind.COLLECTIVE or names_communication(event.name)


def is_compute(event: Event) -> bool:
    return event.kind is Kind.KERNEL and not is_communication(event)


def exposed_ns(events: list[Event], compute: list[Event]) -> int:
    """How long `events` ran while nothing in `compute` did."""
    if not events:
        return 0
    return length_ns(union([*events, *compute])) - length_ns(union(compute))


def _overlap(work: list[Event]) -> Overlap:
    compute = list(filter(is_compute, work))
    communication = list(filter(is_communication, work))
    copies = [event for event in work if event.kind in (Kind.COPY, Kind.FILL)]
    return Overlap(
        length_ns(union(compute)),
        length_ns(union(copies)),
        length_ns(union(communication)),
        exposed_ns(copies, compute),
        exposed_ns(communication, compute),
    )


def _natural(text: str) -> list[tuple[int, str]]:
    """Sorts core 2 before core 10."""
    return [(len(part) if part.isdecimal() else 0, part) for part in re.split(r"(\d+)", text)]
