"""Totals for a whole trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from pytest_opprof.count.flops import count_flops
from pytest_opprof.count.steps import Node, nest, split_steps
from pytest_opprof.lanes.findings import Finding, find_findings
from pytest_opprof.lanes.swimlanes import Swimlanes, analyse
from pytest_opprof.traces.events import DEVICE_WORK, Event, Kind, Trace
from pytest_opprof.traces.intervals import length_ns, span_ns, union
from pytest_opprof.traces.launches import count_lost


class Total(Struct):
    name: str
    calls: int
    time_ns: int


class OperatorTotal(Struct):
    name: str
    calls: int = 0
    self_ns: int = 0  # without the operators that it calls
    total_ns: int = 0


class Summary(Struct):
    trace: Trace
    kernel_count: int
    # None where there is no honest figure.
    kernel_ns: int | None
    busy_ns: int | None
    idle_ns: int | None
    flops: int | None
    uncounted: list[str]
    steps: list[Total]  # of each step's kernels
    kernels: list[Total]  # longest first, with Ascend's collectives
    collectives: set[str]  # the names of those, which the figures for kernels leave out
    operators: list[OperatorTotal]  # on the CPU; longest first, by their own time
    swimlanes: Swimlanes | None
    findings: list[Finding]
    notes: list[str]


def summarise(trace: Trace) -> Summary:
    work = [event for event in trace.events if event.kind in DEVICE_WORK]
    kernels = [event for event in work if event.kind is Kind.KERNEL]
    steps = []
    for step in split_steps(trace):
        own = [event.dur_ns for event in step.device if event.kind is Kind.KERNEL]
        steps.append(Total(step.range.name, len(own), sum(own)))
    unrecorded = trace.device != "cpu" and not kernels
    busy_ns = length_ns(union(work)) if work and not unrecorded else None
    swimlanes = None if unrecorded else analyse(trace)
    collectives = [event for event in trace.events if event.kind is Kind.COLLECTIVE]
    has_shapes = trace.has_all_detail and any(event.inputs for event in trace.events)
    on_cpu = trace.device == "cpu"
    calls = nest(e for e in trace.events if e.kind is Kind.OP) if has_shapes or on_cpu else []
    flops, uncounted = _flops(calls) if has_shapes else (None, [])
    return Summary(
        trace,
        len(kernels),
        None if unrecorded else sum(event.dur_ns for event in kernels),
        busy_ns,
        None if busy_ns is None else span_ns(work) - busy_ns,
        flops,
        uncounted,
        steps,
        _by_name([*kernels, *collectives]),
        {event.name for event in collectives},
        _operators(calls) if on_cpu else [],
        swimlanes,
        find_findings(swimlanes) if swimlanes else [],
        trace.notes + _gaps_in_the_record(trace, work, len(kernels), steps),
    )


def _by_name(events: Iterable[Event]) -> list[Total]:
    times_ns = defaultdict(list)
    for event in events:
        times_ns[event.name].append(event.dur_ns)
    totals = (Total(name, len(own), sum(own)) for name, own in times_ns.items())
    return sorted(totals, key=lambda total: (-total.time_ns, total.name))


def _operators(calls: list[Node]) -> list[OperatorTotal]:
    totals: dict[str, OperatorTotal] = {}
    for root in calls:
        counted_until_ns: dict[str, int] = {}  # an operator may call itself
        for node in root.walk():
            event = node.event
            total = totals.get(event.name) or totals.setdefault(
                event.name, OperatorTotal(event.name)
            )
            total.calls += 1
            total.self_ns += event.dur_ns - length_ns(union(child.event for child in node.children))
            if event.start_ns >= counted_until_ns.get(event.name, event.start_ns):
                total.total_ns += event.dur_ns
                counted_until_ns[event.name] = event.end_ns
    return sorted(totals.values(), key=lambda total: (-total.self_ns, total.name))


def _flops(calls: list[Node]) -> tuple[int, list[str]]:
    counts = [count_flops(root) for root in calls]
    uncounted = sorted({name for flops in counts for name in flops.uncounted})
    return sum(flops.total for flops in counts), uncounted


def _gaps_in_the_record(
    trace: Trace, work: list[Event], kernel_count: int, steps: list[Total]
) -> list[str]:
    lost = count_lost(trace.events, work)
    if trace.device != "cpu" and not kernel_count:
        launches = f"{lost} kernels were launched but no kernel" if lost else "No kernel"
        return [
            f"{launches} was recorded, so device time is unknown, not zero. Record again with "
            "kernel tracing on and hardware counters off."
        ]
    notes = [f"{lost} launches have no kernel, so the totals are too low."] if lost else []
    if steps and (outside := kernel_count - sum(step.calls for step in steps)):
        notes.append(f"{outside} kernels were not launched in any step; the totals include them.")
    return notes
