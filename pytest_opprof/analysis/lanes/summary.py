"""Totals for a whole trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from pytest_opprof.analysis.intervals import length_ns, span_ns, union
from pytest_opprof.analysis.lanes.findings import Finding, find_findings
from pytest_opprof.analysis.lanes.swimlanes import Swimlanes, analyse
from pytest_opprof.analysis.work.flops import count_flops
from pytest_opprof.analysis.work.steps import split_steps
from pytest_opprof.analysis.work.tree import nest
from pytest_opprof.trace.launches import count_lost
from pytest_opprof.trace.model import DEVICE_WORK, Event, Kind, Trace


class Total(Struct):
    name: str
    calls: int
    time_ns: int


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
    kernels: list[Total]  # longest first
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
    flops, uncounted = _flops(trace)
    return Summary(
        trace,
        len(kernels),
        None if unrecorded else sum(event.dur_ns for event in kernels),
        busy_ns,
        None if busy_ns is None else span_ns(work) - busy_ns,
        flops,
        uncounted,
        steps,
        _by_name(kernels),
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


def _flops(trace: Trace) -> tuple[int | None, list[str]]:
    if not trace.has_all_detail or not any(event.inputs for event in trace.events):
        return None, []
    counts = [count_flops(root) for root in nest(e for e in trace.events if e.kind is Kind.OP)]
    uncounted = sorted({name for one in counts for name in one.uncounted})
    return sum(one.total for one in counts), uncounted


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
