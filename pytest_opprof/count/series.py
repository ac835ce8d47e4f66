"""Adds what later steps, other threads and the first call show to the scheduled steps' work."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from pytest_opprof.count.calls import BACKWARD, eager_calls
from pytest_opprof.count.counting import IncompleteProfile, as_count, count_steps
from pytest_opprof.count.flops import count_flops
from pytest_opprof.count.operators import tabulate
from pytest_opprof.count.rows import per_step
from pytest_opprof.count.steps import Step, nest, split_steps
from pytest_opprof.model.units import format_flops
from pytest_opprof.model.work import Count, Series, Work
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Kind, Trace

_FEWEST_REPEATS = 3  # two rare random steps can look like a period, and three almost never do


def find_period(values: Sequence[object]) -> int | None:
    """After how many steps the values repeat exactly: 1 if all are equal."""
    periods = range(1, len(values) // _FEWEST_REPEATS + 1)
    return next((steps for steps in periods if values[steps:] == values[:-steps]), None)


_LATE_STEPS = 3  # by then, buffers that merely fill up have filled
_UNSETTLED_SHARE = 1 / 6  # of the steps: these still free blocks that are older than the profile
_CACHED = 10  # setting up an optimizer's state only doubles or triples a first step


def add_leak_check(work: Work, trace: Trace) -> None:
    late = split_steps(trace)[-_LATE_STEPS:]
    work.counts["retained_bytes"] = as_count([max(0, step.retained_bytes) for step in late])


def add_later_steps(
    work: Work, trace: Trace, first_step: int, *, has_kernels: bool, has_memory: bool
) -> None:
    steps = split_steps(trace)
    skipped = max(1, round(len(steps) * _UNSETTLED_SHARE))
    # As on the CPU, since a kernel that the profiler lost would look like a step that differs.
    series = count_steps([steps], has_kernels=False, has_memory=has_memory).series
    if has_memory:
        # What every step keeps is for the leak check to say. This is what comes on top.
        sizes = [step.retained_bytes for step in steps]
        every_step = max(0, min(sizes[skipped:]))
        checked = work.counts["retained_bytes"].low if every_step else 0
        series["retained_bytes"] = [size - every_step + checked for size in sizes]
    if has_kernels:
        del series["kernel_count"]
    counts = {name: values[skipped - len(steps) :] for name, values in series.items()}
    work.series = Series(first_step + skipped, counts, dict(work.counts))
    period = find_period(list(zip(*counts.values(), strict=True)))
    if period and period > 1:
        _describe_period(work, steps[-period - 1 :], has_kernels, has_memory)
    work.series.counts = {
        name: values
        for name, values in counts.items()
        if name in work.counts and set(values) != {work.counts[name].median}
    }
    work.series.scheduled = {name: work.series.scheduled[name] for name in work.series.counts}
    work.series = work.series if work.series.counts else None


def _describe_period(work: Work, steps: list[Step], has_kernels: bool, has_memory: bool) -> None:
    """A whole period says more than the schedule's few steps. `steps` has one more, before it."""
    try:
        whole = count_steps([steps[1:]], has_kernels=has_kernels, has_memory=False).work
    except IncompleteProfile:
        return
    if has_memory:
        memory = count_steps([steps], has_kernels=False, has_memory=True).work.counts
        work.counts |= {name: memory[name] for name in ("allocated_bytes", "peak_bytes")}
    work.counts |= whole.counts
    work.ops, work.kernels, work.regions = whole.ops, whole.kernels, whole.regions
    work.collectives = whole.collectives
    work.profiled_us = round(fmean(step.range.dur_ns for step in steps[1:]) / 1000, 1)
    work.uncounted, work.break_reasons = whole.uncounted, whole.break_reasons


def add_other_threads(work: Work, trace: Trace, *, has_kernels: bool) -> bool:
    """Whether they called any operator. Work that is not the same in each step is left unknown."""
    tables = []
    for step in split_steps(trace):
        others = nest(event for event in step.host if event.lane != step.range.lane)
        # On a device, autograd's own threads are in every profile.
        roots = [
            node for node in others if not (has_kernels and node.event.name.startswith(BACKWARD))
        ]
        host = [node.event for root in roots for node in root.walk()]
        tables.append(tabulate(Step(step.range, host), on_device=False))
        ends_ns = [event.start_ns for event in step.host if event.name == labels.WAITING]
        work.unawaited |= any(
            event.end_ns > min(ends_ns) for event in host if event.kind is Kind.OP
        )
    if len({(table.flops, table.calls) for table in tables}) > 1:
        work.in_threads = None
    if work.in_threads is None or not tables[0].calls:
        return False
    work.in_threads = {"flops": tables[0].flops}
    work.in_threads |= {} if has_kernels else {"kernel_count": tables[0].calls}
    for name, amount in work.in_threads.items():
        work.counts[name] = Count(*(own + amount for own in work.counts[name]))
        if work.series and name in work.series.counts:
            work.series.counts[name] = [own + amount for own in work.series.counts[name]]
            work.series.scheduled[name] = Count(
                *(own + amount for own in work.series.scheduled[name])
            )
    rows = per_step([table.ops for table in tables])
    work.ops += [replace(row, module="another thread") for row in rows]
    work.uncounted = sorted({*work.uncounted, *tables[0].uncounted})
    return True


def describe_cache(work: Work, first_call: Trace) -> list[str]:
    """A note if later steps do almost none of the first one's work."""
    paused = [event for event in first_call.events if event.name == labels.PAUSED]
    roots = nest(
        event
        for event in first_call.events
        if event.kind is Kind.OP
        and not any(p.start_ns <= event.start_ns < p.end_ns for p in paused)
    )
    flops, calls = sum(count_flops(root).total for root in roots), len(list(eager_calls(roots)))
    later_flops = work.counts["flops"].high if "flops" in work.counts else flops
    later_calls = sum(row.calls for row in work.ops)
    if flops > _CACHED * later_flops:
        figures = f"{format_flops(flops)}, and later steps {format_flops(later_flops)}"
    elif calls > _CACHED * later_calls and not later_flops and not work.kernels:
        figures = f"{calls:,} operator calls, and later steps {later_calls:g}"
    else:
        return []
    return [
        f"the first call did {figures}, so this test measures a cache. To measure the work, "
        "clear the cache in setup="
    ]
