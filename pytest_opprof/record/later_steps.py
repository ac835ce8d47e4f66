"""Looks for what the schedule's steps cannot show: occasional steps, leaks and other workers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from pytest_opprof.model.timing import looks_uneven
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.heap import HeapWatch, measure_leak
from pytest_opprof.record.plan import Plan
from pytest_opprof.record.profiling import Profiles
from pytest_opprof.record.recording import OTHER_PROCESSES, OTHER_THREADS, Recording
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.threads import count_other_threads
from pytest_opprof.record.torch_private.c10d import process_group_backend
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Kind, Trace

__tracebackhide__ = True

_STEPS = 24  # enough to meet logging every 20 steps, and for a short buffer to fill
_FEWEST_STEPS = 12  # fewer could miss logging every 10
_FEWEST_STEPS_FOR_A_LEAK = 6
_LONGER = 3  # where steps differ, a period must be seen three times
_MOST_EVENTS = 200_000  # about 1 GB and 6 s
_SLOWEST_STEP_US = 250_000  # watching such steps takes 6 s
_SUSPICIOUS_BYTES = 32 << 10  # half of what fails a test
_RESERVED_STEPS = 10  # for timing, under max_steps


@dataclass
class LaterSteps:
    plan: Plan
    recording: Recording
    stepper: Stepper
    code: UserCode
    profiles: Profiles
    collect: Callable[[], object]
    step_us: float  # under the profiler

    def affordable_steps(self) -> int:
        """How many to watch, or 0 if too few to be of use."""
        steps = self._room(_STEPS)  # never cut short by the clock, so that every run sees the same
        return steps if steps >= _FEWEST_STEPS and self.step_us <= _SLOWEST_STEP_US else 0

    def watch(self) -> Steps[None]:
        found, heap = self.recording.later, HeapWatch(self.collect)
        scheduled = self.recording.scheduled.cycles[-1]
        with heap.tracing():
            if steps := self.affordable_steps():
                read, first_step = heap.reader(steps, self.step_us), self.stepper.done
                (trace,) = yield from self.profiles.take(self._plan(steps), before_step=read)
                found.watched_steps = steps
                found.leak_check = trace if _grows(scheduled) else None
                found.may_be_uneven = looks_uneven(self.profiles.last.steps_us[heap.ended_after :])
            elif self.stepper.left > _RESERVED_STEPS:
                yield from heap.watch_two_steps(self.stepper)

        if steps and _differ(scheduled, trace):
            found.watched_steps = 0  # until it is known how they differ
            if (longer := self._room(_LONGER * steps)) >= steps and not found.races:
                found.from_step = self.stepper.done
                (found.trace,) = yield from self.profiles.take(self._plan(longer))
                found.leak_check = found.leak_check and found.trace
            else:  # or the schedule's few steps would pass for all that a step can do
                found.from_step, found.trace = first_step, trace
            found.watched_steps = steps
        yield from self.check_for_leak((found.trace or trace) if steps else scheduled)

        if heap.grew is False:
            found.host_retained_bytes = 0
        elif heap.grew and self.stepper.left >= 2 * _STEPS + _RESERVED_STEPS:
            leak = yield from measure_leak(self.stepper, _STEPS, self.collect, self.code)
            found.host_retained_bytes, found.host_leaks = leak
        longest = found.leak_check or found.trace
        late_bytes = _net_bytes(longest)[-(steps // 2 or 1) :] if longest else [0]
        grows = sum(late_bytes) >= _SUSPICIOUS_BYTES * len(late_bytes)
        found.leaks = grows or bool(found.host_retained_bytes)

    def check_for_leak(self, latest: Trace) -> Steps[None]:
        """Tells a leak from a buffer that is still filling, and from the profiler's own doing.

        Recording shapes can keep tensors alive, such as those made under vmap.
        """
        steps = max(_FEWEST_STEPS_FOR_A_LEAK, self._room(_STEPS))
        if _grows(latest) and self.stepper.left > steps + self.plan.active:
            plan = Plan(warmup=0, active=steps, profiler={"record_shapes": False})
            (self.recording.later.leak_check,) = yield from self.profiles.take(plan)

    def _room(self, steps: int) -> int:
        cycle = self.recording.scheduled.cycles[-1]
        events = (len(cycle.events) + len(cycle.allocations)) / self.plan.active
        return int(min(steps, _MOST_EVENTS / events, self.stepper.left - _RESERVED_STEPS))

    def _plan(self, steps: int) -> Plan:
        kept = ("record_shapes", "profile_memory")
        options = {name: value for name, value in self.plan.profiler.items() if name in kept}
        return Plan(warmup=0, active=steps, profiler=options)


def _step_ends_ns(trace: Trace) -> list[int]:
    return sorted(event.end_ns for event in trace.events if event.kind is Kind.STEP)


def _net_bytes(trace: Trace) -> list[int]:
    ends_ns = _step_ends_ns(trace)
    totals = [0] * (len(ends_ns) + 1)
    for block in trace.allocations:
        totals[bisect_right(ends_ns, block.at_ns)] += block.size_bytes
    return totals[:-1]


def _grows(trace: Trace) -> bool:
    return sum(_net_bytes(trace)[-1:]) >= _SUSPICIOUS_BYTES


def _differ(scheduled: Trace, later: Trace) -> bool:
    calls = [*_calls(scheduled)[-1:], *_calls(later)]
    # A cycle's first step misses the frees of older blocks.
    return len(set(calls)) > 1 or len(set(_net_bytes(later)[1:])) > 1


def _calls(trace: Trace) -> list[int]:
    """For each step, a hash of its operators and their shapes, in any order."""
    steps = sorted(
        (event.start_ns, event.end_ns) for event in trace.events if event.kind is Kind.STEP
    )
    starts_ns, hashes = [start_ns for start_ns, _ in steps], [0] * len(steps)
    for event in trace.events:
        index = bisect_right(starts_ns, event.start_ns) - 1
        if event.kind is Kind.OP and index >= 0 and event.start_ns <= steps[index][1]:
            hashes[index] += hash((event.name, str(event.inputs and event.inputs.shapes)))
    return hashes


def look_further(later: LaterSteps, *, timed: bool, in_job: bool) -> Steps[None]:
    recording, stepper, profiles = later.recording, later.stepper, later.profiles
    uncounted = profiles.last.uncounted  # beside the schedule's steps
    recording.later.races = uncounted.started_processes
    backend = process_group_backend()
    has_peers = backend not in (None, "fake")  # and threads of torch's that talk to them
    threaded = recording.threads > 1 or recording.has_kernels or has_peers
    sends = any(
        event.name.startswith(labels.PREFIX) for event in recording.scheduled.cycles[-1].events
    )
    if backend == "fake" and timed and sends:
        recording.notes.append("the fake process group sends nothing, so the time leaves that out")
    if uncounted.threads_were_busy and not threaded:
        recording.others.unseen = OTHER_THREADS
    try:
        if not recording.others.threads_known:
            yield from count_other_threads(recording, stepper, profiles, torch_has_threads=threaded)
        yield from later.watch()
    finally:
        for note in uncounted.notes_on_processes(other_ranks=has_peers and not in_job):
            recording.others.unseen = OTHER_PROCESSES
            recording.notes.append(note)
