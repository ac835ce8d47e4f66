"""Turns Chrome rows into events, in one pass and before the producer is known.

Names of processes may come last, so each dialect's reader finishes the job afterwards. Counters,
asynchronous slices and instants other than memory events are ignored.
"""

from __future__ import annotations

import decimal
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw

from pytest_opprof.traces.events import (
    DEVICE_WORK,
    HOST_COLLECTIVES,
    Allocation,
    Event,
    Inputs,
    Kind,
    Lane,
    Trace,
    kind_of,
)
from pytest_opprof.traces.readers.chrome_rows import Args, BadTrace, Row, RowStream, parse_number

_MOST_REMEMBERED = 100_000
_NOT_TENSORS = ("", "None")
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0*(?!\d)")


class InputsReader:
    """Operators repeat, so equal inputs are parsed and held once."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, ...], Inputs | None] = {}

    def read(self, dims: Raw, types: Raw, scalars: Raw) -> Inputs | None:
        key = (bytes(dims), bytes(types), bytes(scalars))
        if key in self._seen:
            return self._seen[key]
        inputs = _parse(*key)
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen[key] = inputs
        return inputs


def _parse(*texts: bytes) -> Inputs | None:
    """None where they make no sense: the operator then counts as one without shapes."""
    try:
        shapes = json.loads(texts[0] or b"[]", parse_float=parse_number)
        dtypes, scalars = (json.loads(text or b"[]") for text in texts[1:])
        if isinstance(shapes, str):
            shapes = _ZERO_DECIMALS.sub("", shapes)
            shapes = [[int(n) for n in re.findall(r"-?\d+", one)] for one in shapes.split(";")]
            dtypes = [one.strip() for one in (dtypes or "").split(";")]
        if not all(isinstance(one, list) for one in (shapes, dtypes, scalars)):
            return None
        if not all(map(_is_shape, shapes)):
            return None
        dtypes = ["" if dtype in _NOT_TENSORS else str(dtype) for dtype in dtypes]
        values = [_scalar(scalar) for scalar in scalars]
    except (ValueError, AttributeError, RecursionError):
        return None
    missing = len(shapes)
    return Inputs(
        shapes, (dtypes + [""] * missing)[:missing], (values + [None] * missing)[:missing]
    )


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(
        (isinstance(size, int) and abs(size) < 2**63) or _is_shape(size) for size in value
    )


def _scalar(text: Any) -> Any:
    # C++ prints a whole float as "1."
    spelled = re.sub(r"(?<=\d)\.(?!\d)", ".0", str(text).lower())
    try:
        return json.loads(spelled, parse_constant=str, parse_int=_integer)
    except ValueError:
        return None


def _integer(text: str) -> int | float:
    return int(text) if len(text) < 19 else float(text)


_OPERATOR = re.compile(r"^(?!opprof::).*::|Backward|^(triton|cpp)_|^Compiled|^Torch")


def find_regions(trace: Trace) -> None:
    """A label is what neither looks like an operator nor lies inside one."""
    operators = [event for event in trace.events if event.kind is Kind.OP]
    doubtful = {name for name in {event.name for event in operators} if not _OPERATOR.search(name)}
    if not doubtful:
        return
    busy_until_ns: dict[int, int] = {}
    for event in sorted(operators, key=lambda event: (event.start_ns, -event.dur_ns)):
        until_ns = busy_until_ns.get(event.lane, event.start_ns)
        if event.name not in doubtful:
            busy_until_ns[event.lane] = max(until_ns, event.end_ns)
        elif event.start_ns >= until_ns:
            event.kind, event.inputs = Kind.REGION, None


MAX_DETAIL_EVENTS = 1_000_000
MAX_EVENTS = 20_000_000
_MAX_NS = 2**63 - 1
_MAX_US = decimal.Decimal(4 * 10**15)  # the year 2096; a start and a duration still fit 64 bits
_EXACT = decimal.Context(prec=40)  # the user's own context may round
_FLOWS = frozenset({"async_npu", "machine-view-last-dep", "flow"})
_DETAIL = frozenset({Kind.OP, Kind.PYTHON})


_Place = tuple[str, str]  # pid and tid


class Point(NamedTuple):
    lane: int
    at_ns: int


class Collected:
    def __init__(self) -> None:
        self.trace = Trace()
        self.places: dict[_Place, int] = {}
        self.process_names: dict[str, str] = {}
        self.thread_names: dict[_Place, str] = {}
        self.categories: set[str | None] = set()
        #: Rows without a known category that may be device work, with their arguments.
        self.tasks: list[tuple[Event, Args]] = []
        self.flow_starts: dict[tuple[str | None, str], Point] = {}
        self.flow_ends: list[tuple[tuple[str | None, str], Point]] = []
        #: What is wrong with some event of each lane and kind.
        self.broken: dict[tuple[int, Kind], str] = {}
        self.path: Path | None = None  # for a format that has more in the files beside it
        self.outside = b""
        self.closed = True

    def lane(self, place: _Place) -> int:
        return self.places.setdefault(place, len(self.places))

    def named_lanes(self) -> list[Lane]:
        """One for each place, in the order of the events' lane numbers."""
        names = Counter(self.process_names.values())
        lanes = []
        for pid, tid in self.places:
            process = self.process_names.get(pid, "")
            process = process if names[process] == 1 else f"{process or 'process'} {pid}".strip()
            name = self.thread_names.get((pid, tid)) or (tid if " " in tid else f"thread {tid}")
            lanes.append(Lane(process, name.strip()))
        return lanes

    def flows(self) -> list[tuple[Point, Point]]:
        starts = self.flow_starts
        return [(starts[key], end) for key, end in self.flow_ends if key in starts]

    def damage(self, matters: Callable[[int, Kind], bool]) -> str:
        return next((what for place, what in self.broken.items() if matters(*place)), "")

    def require_closed(self) -> None:
        """Only hand-fed generic traces may end without a bracket."""
        if not self.closed:
            raise BadTrace(
                "the file is truncated: its list has no closing bracket, so its figures would be "
                "too low; export it again"
            )


def collect_rows(stream: RowStream) -> Collected:
    collector = _Collector()
    for rows in stream:
        collector.add(rows)
    found = collector.finish()
    found.outside, found.closed = stream.outside, stream.closed
    if not found.trace.events:
        raise BadTrace("it holds no timed event; record it again")
    return found


def to_ns(time_us: decimal.Decimal) -> int:
    if not time_us.is_finite() or not -_MAX_US < time_us < _MAX_US:
        raise ValueError(f"{time_us} is not a time in microseconds")
    return round(time_us.scaleb(3, _EXACT))


def collective_args(
    group: object, elements: object, name: object = None, ranks: object = None
) -> dict[str, Any]:
    """What tells one collective from another, under torch's names."""
    texts = {"Collective name": name, "Process Group Name": group, "Process Group Ranks": ranks}
    args: dict[str, Any] = {key: _id_text(text) for key, text in texts.items() if text is not None}
    return args | ({"In msg nelems": _whole(elements)} if _whole(elements) else {})


def _whole(value: Any, default: int = 0) -> int:
    if type(value) is int:
        return value if -_MAX_NS <= value <= _MAX_NS else default
    text = _id_text(value) if isinstance(value, str) else ""
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else default


def _id_text(value: object) -> str:
    """One spelling for 7, "7" and "7.0"."""
    whole, _, decimals = (text := str(value)).partition(".")
    return whole if whole.removeprefix("-").isdecimal() and not decimals.strip("0") else text


class _Collector:
    def __init__(self) -> None:
        self._found = Collected()
        self._lanes: dict[tuple[Any, Any], int] = {}
        self._kinds: dict[tuple[Any, Any], tuple[str, Kind]] = {}
        self._inputs = InputsReader()
        self._edges: dict[int, list[tuple[int, Row]]] = defaultdict(list)
        self._room = MAX_DETAIL_EVENTS
        self._untimed = 0

    def add(self, rows: list[Row]) -> None:
        found = self._found
        for row in rows:
            try:
                if row.ph == "X":
                    self._slice(row)
                elif row.ph in ("s", "f"):
                    if row.cat in _FLOWS:
                        self._flow(row)
                elif row.ph in ("B", "E"):
                    self._edges[self._lane(row)].append((self._start_ns(row), row))
                elif row.ph == "M":
                    self._metadata(row)
                elif row.name == "[memory]":
                    self._memory(row)
            except (ValueError, OverflowError) as error:
                raise BadTrace(f"the event {row.name!r} has a bad time: {error}") from None
        if len(found.trace.events) + sum(map(len, self._edges.values())) > MAX_EVENTS:
            raise BadTrace(f"it has over {MAX_EVENTS:,} events that count; record fewer steps")

    def finish(self) -> Collected:
        trace = self._found.trace
        self._pair_edges()
        if self._untimed:
            trace.notes.append(f"{self._untimed} events lack a duration and are left out.")
        if self._room < 0:
            trace.has_all_detail = False
            trace.notes.append(
                f"{-self._room:,} operators, Python calls and memory events past the first "
                f"{MAX_DETAIL_EVENTS:,} are left out. Kernel and step figures are complete."
            )
        return self._found

    def _lane(self, row: Row) -> int:
        key = (row.pid, row.tid)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = self._found.lane(_place(row))
        return lane

    def _start_ns(self, row: Row) -> int:
        if row.ts is None:
            raise ValueError('it has no "ts"')
        return to_ns(row.ts)

    def _slice(self, row: Row) -> None:
        if (known := self._kinds.get((row.cat, row.name))) is None:
            name = "(unnamed)" if row.name is None else str(row.name)
            known = self._kinds[row.cat, row.name] = name, kind_of(row.cat or "", name)
            self._found.categories.add(row.cat)
        name, kind = known
        if row.dur is None or not 0 <= row.dur < 1e15:
            # A profiler may leave an unfinished event without a duration, or with -1.
            unfinished = row.dur is None or -1e15 < row.dur < 0
            if kind in DEVICE_WORK or row.args.task_type or row.cat == "event" or not unfinished:
                raise ValueError(f'its "dur" is {row.dur}')
            self._untimed += 1
            self._found.broken[self._lane(row), kind] = f"the event {name!r} has no duration"
            return
        if kind in _DETAIL:
            self._room -= 1
            if self._room < 0:
                return
        event = Event(name, kind, self._lane(row), self._start_ns(row), round(row.dur * 1000))
        self._found.trace.events.append(event)
        if kind in _DETAIL:
            if kind is Kind.OP:
                args = row.args
                event.sequence = _whole(args.sequence, -1)
                if dims := args.dims or args.old_dims:
                    event.inputs = self._inputs.read(dims, args.types, args.scalars)
        elif kind is not Kind.OTHER:
            args = row.args
            event.correlation = _whole(args.correlation)
            if args.collective or args.group:
                event.args = collective_args(
                    args.group, args.elements, args.collective, args.group_ranks
                )
            elif args.dims and name.startswith(HOST_COLLECTIVES):
                event.inputs = self._inputs.read(args.dims, args.types, args.scalars)
        elif (args := row.args).task_type or row.cat == "event" or name.startswith("hcom_"):
            self._found.tasks.append((event, args))

    def _flow(self, row: Row) -> None:
        key, point = (row.cat, _id_text(row.id)), Point(self._lane(row), self._start_ns(row))
        if row.ph == "s":
            self._found.flow_starts[key] = point
        else:
            self._found.flow_ends.append((key, point))

    def _metadata(self, row: Row) -> None:
        if (name := row.args.name) is None:
            return
        if row.name == "process_name":
            self._found.process_names[_place(row)[0]] = str(name)
        elif row.name == "thread_name":
            self._found.thread_names[_place(row)] = str(name)

    def _memory(self, row: Row) -> None:
        self._room -= 1
        if self._room >= 0:
            args = row.args
            self._found.trace.allocations.append(
                Allocation(
                    self._start_ns(row),
                    _whole(args.size_bytes),
                    self._lane(row),
                    _id_text(args.device_type or 0) != "0",
                    _whole(args.address),
                )
            )

    def _pair_edges(self) -> None:
        trace = self._found.trace
        ends_ns = [event.end_ns for event in trace.events] if self._edges else []
        ends_ns += [at_ns for edges in self._edges.values() for at_ns, _ in edges]
        last_ns = max(ends_ns, default=0)
        surplus = unclosed = 0
        for lane, edges in self._edges.items():
            before = surplus + unclosed
            stack: list[tuple[int, Row]] = []
            for at_ns, row in sorted(edges, key=lambda edge: edge[0]):
                if row.ph == "B":
                    stack.append((at_ns, row))
                elif (index := _opener(stack, row)) is None:
                    surplus += 1
                else:
                    self._close(*stack.pop(index), at_ns)
            unclosed += len(stack)
            if surplus + unclosed > before:
                self._found.broken[lane, Kind.OTHER] = "its begin and end events do not match"
            for start_ns, row in stack:
                self._close(start_ns, row, last_ns)
        if surplus:
            trace.notes.append(f"{surplus} unmatched end (E) events are left out.")
        if unclosed:
            trace.notes.append(f"{unclosed} unmatched begin (B) events run to the trace's end.")

    def _close(self, start_ns: int, row: Row, end_ns: int) -> None:
        row.dur = (end_ns - start_ns) / 1000
        row.ph = "X"
        self.add([row])


def _opener(stack: list[tuple[int, Row]], end: Row) -> int | None:
    # Only a few levels down, so that a file of surplus ends is not quadratic.
    for index in range(len(stack) - 1, max(-1, len(stack) - 65), -1):
        if not end.name or stack[index][1].name == end.name:
            return index
    return None


def _place(row: Row) -> _Place:
    return _id_text(row.pid or 0), _id_text(row.tid or 0)
