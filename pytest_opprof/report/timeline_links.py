"""Which call in the timeline a table's row leads to. No link is better than one to another call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.count.calls import is_compiled, stable_name
from pytest_opprof.judge.result import Result
from pytest_opprof.model.headroom import Place
from pytest_opprof.report.privacy import HomeHider
from pytest_opprof.traces.chrome import slice_order
from pytest_opprof.traces.events import Kind, Trace


class Origin(NamedTuple):
    """Where a call came from, by the names of an event's `args`. What is empty is not known."""

    source: str = ""
    module: str = ""
    library: str = ""


#: By name and origin: each call's duration in nanoseconds, and its number among the slices.
Calls = dict[str, dict[Origin, list[tuple[int, int]]]]


class Link(NamedTuple):
    trace: int
    slice: int


def index_calls(trace: Trace) -> Calls:
    """Leaves out what no table counts: inner operators, and a region's mirror on the device."""
    calls: Calls = defaultdict(lambda: defaultdict(list))
    busy_until_ns: dict[int, int] = {}  # by lane, in an operator
    for number, event in enumerate(slice_order(trace)):
        args = event.args or {}
        origin = Origin(*(str(args.get(field, "")) for field in Origin._fields))
        if event.kind is Kind.OP and not is_compiled(event):
            if event.start_ns >= busy_until_ns.get(event.lane, event.start_ns):
                busy_until_ns[event.lane] = event.end_ns
            elif not origin.source:
                continue
        if event.kind is not Kind.REGION or not trace.lanes[event.lane].on_device:
            calls[stable_name(event.name)][origin].append((event.dur_ns, number))
    return calls


class Links:
    """For one result. Of its traces that have calls, the old code's is the last of several."""

    def __init__(self, result: Result, traces: Sequence[Calls | None], hider: HomeHider) -> None:
        self._traces = [(number, calls) for number, calls in enumerate(traces) if calls is not None]
        self._hider = hider
        sides = filter(None, (result.work, result.baseline_work))
        self._collectives = {row.name for work in sides for row in work.collectives}

    def to_row(self, pair: Culprit) -> Link | None:
        row = pair.row
        origin = Origin(row.source, row.module, row.library.source if row.library else "")
        return self._find(row.name, origin, self._traces if pair.new else self._traces[1:][-1:])

    def to_place(self, place: Place) -> Link | None:
        return self._find(place.op, Origin(place.source, place.module), self._traces[:1])

    def _find(self, name: str, origin: Origin, traces: list[tuple[int, Calls]]) -> Link | None:
        wanted = Origin(*map(self._hider.text, origin))
        for number, calls in traces:
            groups = list(calls.get(self._hider.text(name), {}).items())
            if name in self._collectives and wanted.source:
                # Its row has a name of its own, and the line of the operator that starts it.
                on_line = [op for op in calls if wanted.source in {at.source for at in calls[op]}]
                starters = [op for op in on_line if "c10d" in op] or on_line
                groups = [group for op in starters for group in calls[op].items()]
            by_likeness: dict[tuple[bool, ...], list[tuple[int, int]]] = defaultdict(list)
            for found, durations in groups:
                fields = list(zip(wanted, found, strict=True))
                if all(ours == theirs for ours, theirs in fields if ours and theirs):
                    by_likeness[tuple(ours == theirs for ours, theirs in fields)] += durations
            if by_likeness:
                # The longest call may be one that was interrupted.
                return Link(number, median_low(by_likeness[max(by_likeness)])[1])
        return None
