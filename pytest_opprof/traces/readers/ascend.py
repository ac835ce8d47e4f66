"""Timelines from torch_npu (trace_view.json) and from msprof.

Ignores the Overlap Analysis summary, the parts of collectives, counters, and the stream tasks that
only wait or signal.
"""

from __future__ import annotations

import re

from msgspec.structs import replace

from pytest_opprof.traces import labels
from pytest_opprof.traces.events import DEVICE_WORK, Event, Kind, Trace
from pytest_opprof.traces.readers.collect import Collected, Point, collective_args, find_regions

_HARDWARE = "Ascend Hardware"
_COMMUNICATION = ("HCCL", "Communication")
_HOST = ("Python", "CANN")
_COMPUTE = frozenset(
    {"AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AIC", "MIX_AIV", "DSA_SQE", "Other"}
)
# Such as hcom_allReduce__586_3_1: the kind, a hash of the group, and a running number.
_COLLECTIVE = re.compile(r"(hcom_[A-Za-z]*)\D*(?:(\d+)_\d)?")


def recognises(found: Collected) -> bool:
    names = found.process_names.values()
    return (
        any(name.startswith(_HARDWARE) or name == "CANN" for name in names)
        or {"enqueue", "cpu_op"} <= found.categories
        or any(args.task_type for _, args in found.tasks)
    )


def is_collective(name: str) -> bool:
    return name.startswith("hcom_")


def mark_collective(event: Event, elements: object = None) -> None:
    """Its name loses the numbers, which differ from call to call and from run to run."""
    if found := _COLLECTIVE.match(event.name):
        event.args = {"Full name": event.name} | collective_args(found[2], elements)
        event.name, event.kind = found[1], Kind.COLLECTIVE


def finish(found: Collected) -> Trace:
    found.require_closed()
    trace = found.trace
    trace.device, trace.device_model = "npu", "Ascend"
    processes = [found.process_names.get(pid, "") for pid, _ in found.places]
    trace.damage = found.damage(
        lambda lane, kind: (
            kind in (Kind.STEP, Kind.OP) or processes[lane].startswith((_HARDWARE, *_COMMUNICATION))
        )
    )
    for event, args in found.tasks:
        if processes[event.lane] in _COMMUNICATION:
            mark_collective(event, args.count)
        elif processes[event.lane].startswith(_HARDWARE) or not processes[event.lane]:
            event.kind = _task_kind(event.name, str(args.task_type))
            event.args = {"Task Type": str(args.task_type)}
    kept = [e for e in trace.events if e.kind is not Kind.OTHER or processes[e.lane] in _HOST]
    unanswered = _unanswered_launches(found, processes)
    trace.events = kept
    work = [event for event in kept if event.kind in DEVICE_WORK or event.kind is Kind.COLLECTIVE]
    working = {event.lane for event in work}
    trace.lanes = [
        replace(lane, on_device=index in working) for index, lane in enumerate(found.named_lanes())
    ]
    find_regions(trace)
    trace.events += _launches(found, work) + unanswered
    return trace


def _task_kind(name: str, task_type: str) -> Kind:
    if name == "MEMCPY_ASYNC":
        return Kind.COPY
    computes = task_type in _COMPUTE or task_type.startswith("KERNEL_")
    return Kind.KERNEL if computes and name != task_type else Kind.OTHER


def _launches(found: Collected, work: list[Event]) -> list[Event]:
    """No row stands for a launch, so each becomes an instant at its operator's start."""
    launched = {end: start for start, end in found.flows()}
    launches: dict[Point, Event] = {}
    for event in work:
        if (start := launched.get(Point(event.lane, event.start_ns))) is not None:
            launch = Event(labels.IMPLIED_LAUNCH, Kind.LAUNCH, *start, 0, len(launches) + 1)
            event.correlation = launches.setdefault(start, launch).correlation
    return list(launches.values())


def _unanswered_launches(found: Collected, processes: list[str]) -> list[Event]:
    """A flow that reaches no row of the device has lost its kernel."""
    rows = {Point(event.lane, event.start_ns) for event in found.trace.events}
    return [
        Event(labels.UNANSWERED_LAUNCH, Kind.LAUNCH, *start, 0, -number)
        for number, (start, end) in enumerate(found.flows(), 1)
        if end not in rows and processes[end.lane].startswith(_HARDWARE)
    ]
