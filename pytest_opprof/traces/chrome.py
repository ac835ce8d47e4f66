"""Writes a trace as Chrome trace JSON, laid out as torch.profiler lays it out.

Perfetto, HolisticTraceAnalysis and TensorBoard's profiler plugin all read that layout. The header
has no host name and no path.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_opprof.traces.events import DEVICE_WORK, Event, Kind, Lane, Trace

_CATEGORIES = {
    Kind.STEP: "user_annotation",
    Kind.REGION: "user_annotation",
    Kind.OP: "cpu_op",
    Kind.PYTHON: "python_function",
    Kind.LAUNCH: "cuda_runtime",
    Kind.KERNEL: "kernel",
    Kind.COPY: "gpu_memcpy",
    Kind.FILL: "gpu_memset",
    Kind.COLLECTIVE: "collective",
    Kind.OTHER: "other",
}
_LABELS = frozenset({Kind.STEP, Kind.REGION})
_CALLERS = _LABELS | {Kind.OP}
# The numbers of c10::DeviceType. Devices that torch does not know share PrivateUse1.
_DEVICE_TYPES = {"cuda": 1, "xpu": 12, "mps": 13, "mtia": 19}
_PRIVATE_USE = 20
# A device's pid is its index, so host processes are numbered well clear of those.
_FIRST_HOST_PID = 1000
# These would clash with the numbers given here, if an event kept them from another file.
_RENUMBERED = frozenset({"External id", "external id", "correlation", "device", "stream"})
_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))

_Row = dict[str, Any]


class _Place(NamedTuple):
    pid: int
    tid: int


def to_chrome(trace: Trace) -> bytes:
    """Valid JSON, whatever the names hold."""
    body = ",\n".join(map(_ENCODER.encode, chrome_rows(trace)))
    text = f"{chrome_opening(trace)}{body}\n]}}\n"
    try:
        return text.encode()
    except UnicodeEncodeError:
        # Strict parsers refuse a lone surrogate even as an escape, so spell it out as text.
        return _SURROGATE.sub(lambda found: f"\\\\u{ord(found[0]):04x}", text).encode()


def chrome_opening(trace: Trace) -> str:
    """The file up to its first row."""
    # The header keeps its spaces: HolisticTraceAnalysis finds the rank with a pattern.
    header = json.dumps(_header(trace, _places(trace.lanes)), ensure_ascii=False)
    return f'{header.removesuffix("}")},\n"traceEvents": [\n'


def chrome_rows(trace: Trace) -> Iterator[_Row]:
    """The file's rows, timed from `origin_ns`, with the slices in `slice_order`."""
    places = _places(trace.lanes)
    origin = origin_ns(trace)
    yield from _names(trace.lanes, places)
    yield from _slices(trace, places, origin)
    yield from _memory(trace, places, origin)


def slice_order(trace: Trace) -> list[Event]:
    """Lane by lane, each event before those that it encloses."""
    return sorted(trace.events, key=lambda event: (event.lane, event.start_ns, -event.dur_ns))


def origin_ns(trace: Trace) -> int:
    starts = (event.start_ns for event in trace.events)
    return min(itertools.chain(starts, (block.at_ns for block in trace.allocations)), default=0)


def _header(trace: Trace, places: list[_Place]) -> _Row:
    return {
        "schemaVersion": 1,
        "deviceProperties": [
            {"id": pid, "name": trace.device_model or trace.device}
            for pid in _device_pids(trace.lanes, places)
        ],
        "distributedInfo": {"rank": 0, "world_size": 1},
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": 0,
        "opprofDevice": trace.device,
    }


def _device_pids(lanes: list[Lane], places: list[_Place]) -> list[int]:
    return sorted({place.pid for lane, place in zip(lanes, places, strict=True) if lane.on_device})


def _places(lanes: list[Lane]) -> list[_Place]:
    """A distinct pid and tid for each lane. Device 1 and stream 7 keep their numbers."""
    pids: dict[tuple[str, bool], int] = {}
    tids: dict[int, set[int]] = {}
    places = []
    for lane in lanes:
        process = (lane.process, lane.on_device)
        if process not in pids:
            wanted = _last_number(lane.process, 0) if lane.on_device else _FIRST_HOST_PID
            pids[process] = _first_free(wanted, set(pids.values()))
        taken = tids.setdefault(pids[process], set())
        tid = _first_free(_last_number(lane.name, 1), taken)
        taken.add(tid)
        places.append(_Place(pids[process], tid))
    return places


def _last_number(name: str, default: int) -> int:
    found = re.search(r"(?<![0-9])[0-9]{1,9}$", name)
    return int(found[0]) if found else default


def _first_free(wanted: int, taken: set[int]) -> int:
    return next(number for number in itertools.count(wanted) if number not in taken)


def _names(lanes: list[Lane], places: list[_Place]) -> Iterator[_Row]:
    def row(name: str, pid: int, tid: int, /, **args: object) -> _Row:
        return {"ph": "M", "name": name, "pid": pid, "tid": tid, "ts": 0, "args": args}

    named = set()
    for index, (lane, (pid, tid)) in enumerate(zip(lanes, places, strict=True)):
        if pid not in named:
            named.add(pid)
            yield row("process_name", pid, 0, name=lane.process)
            yield row("process_labels", pid, 0, labels=f"GPU {pid}" if lane.on_device else "CPU")
            yield row("process_sort_index", pid, 0, sort_index=index + lane.on_device * len(lanes))
        yield row("thread_name", pid, tid, name=lane.name)
        yield row("thread_sort_index", pid, tid, sort_index=index)


def _slices(trace: Trace, places: list[_Place], origin: int) -> Iterator[_Row]:
    events = slice_order(trace)
    external_ids = _external_ids(events)
    launches = {
        event.correlation: external_id
        for event, external_id in zip(events, external_ids, strict=True)
        if event.kind is Kind.LAUNCH and event.correlation
    }
    linked = {event.correlation for event in events if event.kind in DEVICE_WORK} & launches.keys()
    for event, external_id in zip(events, external_ids, strict=True):
        pid, tid = places[event.lane]
        at = {"pid": pid, "tid": tid, "ts": (event.start_ns - origin) / 1000}
        args = _arguments(event)
        if event.kind in DEVICE_WORK:
            args.update(device=pid, stream=tid)
            external_id = launches.get(event.correlation, 0)
        if external_id:
            args["External id"] = external_id
        mirrored = event.kind in _LABELS and trace.lanes[event.lane].on_device
        category = "gpu_user_annotation" if mirrored else _CATEGORIES[event.kind]
        dur_us = event.dur_ns / 1000
        yield {"ph": "X", "cat": category, "name": event.name, **at, "dur": dur_us, "args": args}
        if event.correlation in linked:
            arrow = {"cat": "ac2g", "name": "ac2g", **at, "id": event.correlation}
            if event.kind is Kind.LAUNCH:
                yield {"ph": "s", **arrow}
            elif event.kind in DEVICE_WORK:
                yield {"ph": "f", **arrow, "bp": "e"}


def _external_ids(events: list[Event]) -> list[int]:
    """A number for each operator and label. A launch takes that of its innermost caller."""
    numbers = itertools.count(1)
    callers: list[tuple[Event, int]] = []
    external_ids = []
    for event in events:
        while callers and (
            callers[-1][0].lane != event.lane or callers[-1][0].end_ns < event.end_ns
        ):
            callers.pop()
        if event.kind in _CALLERS:
            callers.append((event, next(numbers)))
        has_id = callers and (event.kind in _CALLERS or event.kind is Kind.LAUNCH)
        external_ids.append(callers[-1][1] if has_id else 0)
    return external_ids


def _arguments(event: Event) -> _Row:
    details = event.args or {}
    args = {str(key): _plain(value) for key, value in details.items() if key not in _RENUMBERED}
    if event.correlation:
        args["correlation"] = event.correlation
    if event.sequence >= 0:
        args["Sequence number"] = event.sequence
    if (inputs := event.inputs) is not None:
        args["Input Dims"] = inputs.shapes
        args["Input type"] = inputs.dtypes
        args["Concrete Inputs"] = ["" if value is None else str(value) for value in inputs.scalars]
    return args


def _plain(value: object) -> object:
    """The value, with whatever JSON cannot hold turned into text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value)


def _memory(trace: Trace, places: list[_Place], origin: int) -> Iterator[_Row]:
    device_type = _DEVICE_TYPES.get(trace.device, _PRIVATE_USE)
    device_id = min(_device_pids(trace.lanes, places), default=0)
    held_bytes = {False: 0, True: 0}
    for block in sorted(trace.allocations, key=lambda block: block.at_ns):
        held_bytes[block.on_device] += block.size_bytes
        pid, tid = places[block.lane]
        yield {
            "ph": "i",
            "cat": "cpu_instant_event",
            "s": "t",
            "name": "[memory]",
            "pid": pid,
            "tid": tid,
            "ts": (block.at_ns - origin) / 1000,
            "args": {
                "Device Type": device_type if block.on_device else 0,
                "Device Id": device_id if block.on_device else -1,
                "Bytes": block.size_bytes,
                "Total Allocated": held_bytes[block.on_device],
            },
        }
