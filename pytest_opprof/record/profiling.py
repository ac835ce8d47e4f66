"""Takes the profiles of one measurement, fitted to the step's size."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.pacing import MIN_ROUNDS
from pytest_opprof.record.plan import Plan, TooLargeToProfile
from pytest_opprof.record.recording import Recording
from pytest_opprof.record.schedule import Profiler
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.c10d import (
    free_sent_blocks,
    marking_collectives,
    process_group_backend,
)
from pytest_opprof.record.torch_private.checkpoints import (
    discount_stopped_operators,
    marking_early_stops,
)
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.torch_private.storages import StorageWatch
from pytest_opprof.record.total_memory import WatchedStepper
from pytest_opprof.traces.events import Kind, Trace
from pytest_opprof.traces.launches import count_lost_in_steps

__tracebackhide__ = True

# Measured on torch 2.13: an operator's event, one without shapes, and its two memory events.
_EVENT_BYTES, _BARE_EVENT_BYTES, _MEMORY_BYTES = 6500, 1900, 5000
_MOST_EVENTS_PER_OPERATOR = 5  # as for `x + 1`, which makes a tensor of its number
PROFILE_BYTES = 1.5e9  # with torch itself and the analysis, a process has reached 2.8 GB
_BARE_ALLOWANCE = 1.3  # a little more is better than no figure at all


def fit_to_size(plan: Plan, operators: int, first_call: Trace | None) -> tuple[Plan, list[str]]:
    """The plan, and notes on what it now leaves out. A larger `active` is the user's own choice."""
    events = operators * _events_per_operator(first_call)
    step_bytes = events * _EVENT_BYTES + operators * _MEMORY_BYTES
    size = f"a step calls {operators:,} operators"
    if min(plan.active, Plan.active) * step_bytes <= PROFILE_BYTES:
        return plan, []
    if 2 * step_bytes <= PROFILE_BYTES:  # memory takes two: the first misses older blocks' frees
        return replace(plan, active=2), [f"{size}, so only two steps are profiled"]
    if events * _BARE_EVENT_BYTES > _BARE_ALLOWANCE * PROFILE_BYTES:
        raise TooLargeToProfile(
            f"{size}, and its profile would take over 2 GB. Measure a smaller part, such as one "
            "pass of its loop"
        )
    has_shapes = plan.needs_counts or events * _EVENT_BYTES <= PROFILE_BYTES
    options = {**plan.profiler, "profile_memory": plan.needs_counts, "record_shapes": has_shapes}
    lost = "" if plan.needs_counts else " without its memory" + " or its FLOPs" * (not has_shapes)
    return replace(plan, active=1, repeat=1, profiler=options), [
        f"{size}, so only one step is profiled{lost}"
    ]


def _events_per_operator(first_call: Trace | None) -> float:
    calls = events = busy_until_ns = 0
    operators = (
        (event for event in first_call.events if event.kind is Kind.OP) if first_call else ()
    )
    for event in sorted(operators, key=lambda event: event.start_ns):
        calls, events = calls + (event.start_ns >= busy_until_ns), events + 1
        busy_until_ns = max(busy_until_ns, event.end_ns)
    return min(round(events / calls) if calls else 3, _MOST_EVENTS_PER_OPERATOR)


_RETRIES = 2


class Profiles:
    def __init__(
        self,
        stepper: Stepper,
        device: Device,
        guard: ProfilerGuard,
        between_steps: Callable[[], None],
    ) -> None:
        self.device = device
        self.running: Profiler | None = None
        #: Stands in for the allocator, where tensors hold no data.
        self.storages: StorageWatch | None = None
        self._stepper = stepper
        self._guard = guard
        self._between_steps = between_steps
        self.last = Profiler(Plan(), device, guard)

    def take(
        self,
        plan: Plan,
        stepper: Stepper | None = None,
        before_step: Callable[[], None] = lambda: None,
        retries: int = 0,
    ) -> Steps[list[Trace]]:
        def after_setup() -> None:
            before_step()
            if plan.cold_cache:
                self.device.flush_cache()

        self.running = self.last = Profiler(plan, self.device, self._guard, retries)
        stepper = stepper or self._stepper
        if self.storages:
            stepper = WatchedStepper(stepper, self.storages)
        try:
            with nullcontext() if self.storages else marking_collectives(), marking_early_stops():
                cycles = yield from self.last.run(stepper, self._between_steps, after_setup)
        finally:
            self.running = None
        for trace in cycles:
            if self.storages:
                self.storages.read_marks(trace)
            free_sent_blocks(trace)
            discount_stopped_operators(trace)
        return [self.label(trace) for trace in cycles]

    def retake_while_incomplete(self, plan: Plan, cycles: list[Trace]) -> Steps[list[Trace]]:
        """The first kernels of a profile are sometimes lost. Keeps the best attempt."""
        lost = sum(map(count_lost_in_steps, cycles))
        for retries in range(1, _RETRIES + 1):
            if not lost or self._stepper.left < plan.scheduled_steps + MIN_ROUNDS:
                break
            again = yield from self.take(plan.without_handlers(), retries=retries)
            if (now_lost := sum(map(count_lost_in_steps, again))) < lost:
                cycles, lost = again, now_lost
        return cycles

    def keep(self, plan: Plan, cycles: list[Trace], recording: Recording) -> None:
        """Makes these the counted cycles, and notes what they can show."""
        recording.scheduled.cycles = [self.label(trace) for trace in cycles]
        recording.scheduled.has_process_group = process_group_backend() is not None
        recording.scheduled.has_shapes = bool(plan.profiler.get("record_shapes", True))
        # A device that reports no blocks has not thereby allocated none.
        recording.scheduled.has_memory = bool(plan.profiler.get("profile_memory", True)) and (
            self.device.reports_memory
            or any(block.on_device for trace in cycles for block in trace.allocations)
        )

    def label(self, trace: Trace) -> Trace:
        trace.device, trace.device_model = self.device.type, self.device.model
        return trace
