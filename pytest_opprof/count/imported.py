"""Makes a measurement of a trace that another tool recorded."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_opprof.count.counting import Counted, IncompleteProfile, as_count, count_steps
from pytest_opprof.count.rows import group, per_step
from pytest_opprof.count.steps import Step, split_steps, whole_as_step
from pytest_opprof.lanes.stragglers import call_name, is_call
from pytest_opprof.model.timing import Timing
from pytest_opprof.model.work import Row
from pytest_opprof.traces.events import DEVICE_WORK, Kind, Trace
from pytest_opprof.traces.intervals import span_ns

_SLIGHT_SHARE = 0.01


def count_trace(trace: Trace) -> tuple[Counted, Timing]:
    """Raises IncompleteProfile if no step of it can be trusted."""
    if trace.damage:
        raise IncompleteProfile(f"the file is damaged: {trace.damage}; export it again")
    on_device = trace.device != "cpu"
    steps = split_steps(trace)
    # The profiler opens one more step than was run.
    if len(steps) > 1 and _is_stub(steps[-1], steps[-2], on_device=on_device):
        steps.pop()
    notes = list(trace.notes)
    if not steps or (on_device and not any(step.device for step in steps)):
        steps = [whole_as_step(trace)]
    notes += _leftovers(trace, steps)
    has_memory = trace.has_all_detail and any(step.allocations for step in steps)
    counted = count_steps([steps], has_kernels=on_device, has_memory=has_memory)
    counts = counted.work.counts
    # A file shows neither what was freed between steps nor what Dynamo did.
    for name in ("retained_bytes", "graph_breaks"):
        counts.pop(name, None)
    if not trace.has_all_detail or not any(event.inputs for event in trace.events):
        del counts["flops"]
        counted.work.uncounted = []
    if not any(step.host for step in steps) or not (trace.has_all_detail or on_device):
        del counts["syncs"]
    if not trace.has_all_detail:
        counted.work.ops = []
        if not on_device:
            del counts["kernel_count"]
    if "collectives" not in counts:
        _count_collectives(counted)
    counted.notes[:0] = notes
    counted.work.may_be_truncated = trace.may_be_truncated
    wall_us = [max(time_ns, 1) / 1000 for time_ns in _paces_ns(counted.steps)]
    idle = [0.0] * len(wall_us)
    return counted, Timing(wall_us, idle, list(idle), device_us=counted.device_us)


def _count_collectives(counted: Counted) -> None:
    """Another tool's trace lacks the marks that recording adds, and shows the backend's calls."""
    calls = [
        [
            Row(call_name(event), 1, event.dur_ns / 1000)
            for event in (*step.host, *step.device, *step.collectives)
            if is_call(event)
        ]
        for step in counted.steps
    ]
    if any(calls):
        counted.work.counts["collectives"] = as_count(list(map(len, calls)))
        counted.work.collectives = per_step(list(map(group, calls)))


def _is_stub(step: Step, before: Step, *, on_device: bool) -> bool:
    if on_device:
        return not step.device
    has_ops, had_ops = (any(e.kind is Kind.OP for e in one.host) for one in (step, before))
    return not step.host or (had_ops and not has_ops)


def _leftovers(trace: Trace, steps: list[Step]) -> list[str]:
    total_ns = sum(event.dur_ns for event in trace.events if event.kind in DEVICE_WORK)
    left_ns = total_ns - sum(event.dur_ns for step in steps for event in step.device)
    if left_ns <= _SLIGHT_SHARE * total_ns:
        return []
    return [f"{left_ns / total_ns:.0%} of device time belongs to no step: left out"]


def _paces_ns(steps: list[Step]) -> Iterator[int]:
    """Nothing synchronised the steps, so whichever of host and device took longer sets the pace."""
    done_ns = None
    for step in steps:
        tasks = [*step.device, *step.collectives]
        device_ns = span_ns(tasks)
        if tasks:
            end_ns = max(event.end_ns for event in tasks)
            # On several streams, one step starts while the last is still running.
            device_ns = device_ns if done_ns is None else min(device_ns, end_ns - done_ns)
            done_ns = end_ns
        yield max(step.range.dur_ns, device_ns)
