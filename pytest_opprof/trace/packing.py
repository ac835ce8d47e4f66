"""A trace as compact bytes, for the way from a worker to the report."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from pytest_opprof.trace.model import Lane, Trace


def join(cycles: Sequence[Trace]) -> Trace:
    """Several profiler cycles on one time axis."""
    if len(cycles) == 1:
        return cycles[0]
    whole = replace(cycles[0], lanes=[], events=[], allocations=[])
    index: dict[Lane, int] = {}
    for cycle in cycles:
        lanes = [index.setdefault(lane, len(index)) for lane in cycle.lanes]
        whole.events += [replace(event, lane=lanes[event.lane]) for event in cycle.events]
        whole.allocations += [replace(one, lane=lanes[one.lane]) for one in cycle.allocations]
    whole.lanes = list(index)
    return whole


def pack(trace: Trace) -> bytes:
    # A scalar argument may be something that msgpack lacks, such as a complex number.
    return zlib.compress(msgspec.msgpack.encode(trace, enc_hook=repr), 1)


def unpack(data: bytes) -> Trace:
    return msgspec.msgpack.decode(zlib.decompress(data), type=Trace)
