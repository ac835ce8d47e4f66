"""Counts the work in profiled steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from statistics import median_low

from msgspec import Struct

from pytest_opprof.count.collectives import count_collectives, tabulate_collectives
from pytest_opprof.count.compiled import compiled_bytes, count_compiled
from pytest_opprof.count.memory import live_at_peak, rounding
from pytest_opprof.count.operators import tabulate
from pytest_opprof.count.rows import per_step
from pytest_opprof.count.steps import Step, nest, split_steps, sync_finder
from pytest_opprof.lanes.swimlanes import is_communication
from pytest_opprof.model.work import Count, Row, Work
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Kind, Trace
from pytest_opprof.traces.intervals import length_ns, union
from pytest_opprof.traces.launches import starts_kernel

_RECURS = 3


class IncompleteProfile(Exception):
    """The profile cannot be trusted. The message says why."""


class Counted(Struct):
    work: Work
    steps: list[Step]  # those that were complete
    device_us: list[float]  # each step's device busy time; empty on the CPU
    op_calls: dict[str, float]  # per step, inner operators included
    notes: list[str]
    series: dict[str, list[int]]  # each step's counts
    regions: list[Row] = []  # a row for each step that has the region


def count_work(cycles: Sequence[Trace], *, has_kernels: bool, has_memory: bool) -> Counted:
    by_cycle = [split_steps(trace) for trace in cycles]
    counted = count_steps(by_cycle, has_kernels=has_kernels, has_memory=has_memory)
    if has_kernels:
        counted.device_us = [_own_busy_ns(step) / 1000 for step in counted.steps]
    if any(map(_replays_a_graph, counted.steps)):
        _leave_out_what_a_graph_hides(counted)
    elif has_memory and cycles[-1].device == "cuda":
        blocks = counted.steps[-1].allocations
        both = {"allocated_bytes": rounding(blocks), "peak_bytes": rounding(live_at_peak(blocks))}
        counted.work.rounding = both
    return counted


def _own_busy_ns(step: Step) -> int:
    """A collective's kernel runs until its peers arrive, which only the wall time should bear."""
    own = [event for event in step.device if not is_communication(event)]
    return length_ns(union(own)) or step.busy_ns


def _replays_a_graph(step: Step) -> bool:
    return any(starts_kernel(event) and "GraphLaunch" in event.name for event in step.host)


def _leave_out_what_a_graph_hides(counted: Counted) -> None:
    """A replay calls no operator and allocates nothing, which is not to say that it costs none."""
    for counts in (counted.work.counts, counted.series):
        for name in ("flops", "allocated_bytes", "peak_bytes", "compiled_kernels"):
            counts.pop(name, None)
    if counted.work.ran_compiled:
        counted.work.counts["compiled_kernels"] = counted.work.counts["kernel_count"]
    counted.notes.append("FLOPs and memory are not counted: a CUDA graph's replay hides them")


def count_steps(by_cycle: list[list[Step]], *, has_kernels: bool, has_memory: bool) -> Counted:
    steps = [step for cycle in by_cycle for step in cycle]
    notes = []
    if not steps:
        raise IncompleteProfile("the profile holds no step")
    if has_kernels:
        complete = _complete(steps)
        if dropped := len(steps) - len(complete):
            notes.append(f"{dropped} of {len(steps)} profiled steps lacked kernels: left out")
        steps = complete

    tables = [tabulate(step, on_device=has_kernels) for step in steps]
    breaks = [_graph_breaks(step) for step in steps]
    series = {
        "flops": [table.flops for table in tables],
        "kernel_count": [
            sum(event.kind is Kind.KERNEL for event in step.device) if has_kernels else table.calls
            for step, table in zip(steps, tables, strict=True)
        ],
        "syncs": [sum(map(sync_finder(step), step.host)) for step in steps],
        "graph_breaks": [len(reasons) for reasons in breaks],
        **count_collectives(steps),
        **count_compiled(steps),
    }
    if has_memory:
        series |= _memory(by_cycle)
    work = Work(
        counts={name: as_count(values) for name, values in series.items() if values},
        ops=per_step([table.ops for table in tables]),
        kernels=per_step([table.kernels for table in tables]),
        collectives=tabulate_collectives(steps),
        regions=per_step([table.regions for table in tables]),
        uncounted=sorted({name for table in tables for name in table.uncounted}),
        break_reasons=sorted({reason for reasons in breaks for reason in reasons if reason}),
        profiled_us=round(min(step.range.dur_ns for step in steps) / 1000, 1),
        compiled_bytes=compiled_bytes(steps[-1]),
    )
    calls = Counter(e.name for step in steps for e in step.host if e.kind is Kind.OP)
    return Counted(
        work,
        steps,
        [step.busy_ns / 1000 for step in steps] if has_kernels else [],
        {name: count / len(steps) for name, count in calls.items()},
        notes,
        series,
        [row for table in tables for row in table.regions],
    )


def as_count(values: list[int]) -> Count:
    return Count(min(values), median_low(values), max(values))


def _complete(steps: list[Step]) -> list[Step]:
    answered = [step for step in steps if step.busy_ns and not step.lost_kernels]
    if not answered:
        lost = sum(step.lost_kernels for step in steps)
        raise IncompleteProfile(
            f"the profiler lost the kernels of {lost} launches; record it in a fresh process"
            if lost
            else 'no kernel ran on the device; if the step uses the CPU, set device="cpu"'
        )

    # A graph's one launch is answered even if most of its kernels are lost. Steps that made the
    # same calls must have run equally many.
    def calls(step: Step) -> tuple[int, int]:
        operators = sum(event.kind is Kind.OP for event in step.host)
        return operators, sum(map(starts_kernel, step.host))

    def kernels(step: Step) -> int:
        return sum(event.kind is Kind.KERNEL for event in step.device)

    most: Counter[tuple[int, int]] = Counter()
    for step in answered:
        most[calls(step)] = max(most[calls(step)], kernels(step))
    # A loss does not repeat exactly, so a count that recurs is a smaller graph.
    seen = Counter(map(kernels, answered))
    return [
        step
        for step in answered
        if not step.host or kernels(step) == most[calls(step)] or seen[kernels(step)] >= _RECURS
    ]


def _graph_breaks(step: Step) -> list[str]:
    """A reason, or "", for each compiled frame that hands over to Python part-way."""
    reasons = {}
    for root in nest(e for e in step.host if e.name.startswith(labels.COMPILED_REGION)):
        for node in root.walk():
            reason = (node.event.args or {}).get(labels.GRAPH_BREAK_ARG, "")
            if reason or node.children:
                reasons[node.event.name] = reason
    return list(reasons.values())


def _memory(by_cycle: list[list[Step]]) -> dict[str, list[int]]:
    # A cycle's first step misses the frees of blocks that are older than the profile.
    settled = [step for cycle in by_cycle for step in cycle[1:] or cycle]
    sizes = [[allocation.size_bytes for allocation in step.allocations] for step in settled]
    return {
        "allocated_bytes": [sum(size for size in step if size > 0) for step in sizes],
        "peak_bytes": [max(accumulate(step, initial=0)) for step in sizes],
        "retained_bytes": [max(0, step.retained_bytes) for step in settled],
    }
