"""torch.profiler's traces, from 2021 on: CUDA, ROCm, XPU, MTIA, HPU and the CPU.

Kernels are told by category, never by pid. Flows and "External id" are ignored: the first add
nothing to the correlation, and the second is often wrong.
"""

from __future__ import annotations

import re

from pytest_opprof.traces.events import DEVICE_WORK, Kind, Lane, Trace, kind_of
from pytest_opprof.traces.launches import starts_kernel
from pytest_opprof.traces.readers.collect import Collected, find_regions

_MODEL = re.compile(rb'"(?:device|compute)Properties"\s*:\s*\[[^\]]*?"name"\s*:\s*"([^"]*)"')
_OUR_DEVICE = re.compile(rb'"opprofDevice": "(\w+)"')
_ONLY_KINETO = ("cpu_op", "kernel", "Kernel", "gpu_memcpy", "user_annotation", "mtia_ccp_events")
_HOST = frozenset(Kind) - DEVICE_WORK - {Kind.OTHER}
_DEVICES = ("xpu", "mtia", "hpu", "privateuse1")


def recognises(found: Collected) -> bool:
    if any(pid == "Spans" for pid, _ in found.places):
        return True
    # Other tools also have categories such as "runtime", but no correlations or aten operators.
    kinds = {kind_of(category or "", "") for category in found.categories}
    return bool(kinds - {Kind.OTHER}) and (
        b'"schemaVersion"' in found.outside
        or not found.categories.isdisjoint(_ONLY_KINETO)
        or any(
            e.correlation or e.kind is Kind.STEP or "aten::" in e.name for e in found.trace.events
        )
    )


def finish(found: Collected) -> Trace:
    found.require_closed()
    trace = found.trace
    trace.lanes = found.named_lanes()
    trace.damage = found.damage(lambda _, kind: kind in (Kind.STEP, Kind.OP, Kind.LAUNCH))
    places = list(found.places)
    working = {event.lane for event in trace.events if event.kind in DEVICE_WORK}
    pids = {places[lane][0] for lane in working}
    hosts = {event.lane for event in trace.events if event.kind in _HOST}
    for lane, (pid, tid) in enumerate(places):
        if lane in working or (pid in pids and lane not in hosts):
            name = trace.lanes[lane].name
            trace.lanes[lane] = Lane(
                f"device {pid}", f"stream {tid}" if name == f"thread {tid}" else name, True
            )
    # The profiler's own span would stretch every view of the trace.
    spans = {lane for lane, (pid, _) in enumerate(places) if pid in ("Spans", "Traces")}
    trace.events = [event for event in trace.events if event.lane not in spans]
    if "user_annotation" not in found.categories:
        find_regions(trace)
    if working or any(map(starts_kernel, trace.events)):
        prefixes = {(category or "").partition("_")[0] for category in found.categories}
        trace.device = next((device for device in _DEVICES if device in prefixes), "cuda")
        if ours := _OUR_DEVICE.search(found.outside):
            trace.device = ours[1].decode()
        if model := _MODEL.search(found.outside):
            trace.device_model = model[1].decode(errors="replace")
    return trace
