"""Runs the test's schedule under the profiler, one trace per cycle, or with NVTX or ITT ranges."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.profiler import record_function

from pytest_opprof.record.clock import WOKE_NS, Clock
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.plan import Plan, Unmeasurable
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.dispatch import visible_custom_ops
from pytest_opprof.record.torch_private.dynamo import compiler_left_unimported
from pytest_opprof.record.torch_private.inductor import VisibleKernels, mark_graphs
from pytest_opprof.record.torch_private.profiler import ProfilerGuard, quiet_profiler_logs
from pytest_opprof.record.torch_private.recompiles import mark_regions
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Kind, Trace

__tracebackhide__ = True

_BUSY_SHARE = 0.3  # of a core; timers and loggers stay far below


class UncountedWork:
    def __init__(self) -> None:
        self._wall_ns = self._threads_ns = 0
        self._finished_children_s = 0.0
        self._workers = 0

    def step_begins(self) -> None:
        self._tally(-1)

    def step_ends(self) -> None:
        self._tally(+1)
        self._workers = max(self._workers, len(multiprocessing.active_children()))

    @property
    def threads_were_busy(self) -> bool:
        return self._threads_ns > max(_BUSY_SHARE * self._wall_ns, WOKE_NS)

    @property
    def started_processes(self) -> bool:
        return self._finished_children_s > 1e-6

    def notes_on_processes(self, *, other_ranks: bool) -> Iterator[str]:
        """`other_ranks` says that there is a process group whose ranks are not all measured."""
        if other_ranks and (ranks := torch.distributed.get_world_size()) > 1:
            yield (
                f"this is one of {ranks} ranks: the other processes' work is not counted, and "
                "waiting for them is part of the time"
            )
        elif self._workers or self.started_processes:
            yield "other processes ran beside the steps, and their work is not counted"

    def _tally(self, sign: int) -> None:
        times = os.times()
        self._finished_children_s += sign * (times.children_user + times.children_system)
        self._wall_ns += sign * round(1e9 * Clock.real_s())
        self._threads_ns += sign * Clock.other_threads_ns()


_SPARE_KERNELS = 8  # reports tell of a few lost kernels, and each retry doubles these
OTHER_PROFILER = (
    "another profiler was running, and torch allows one at a time. Remove it, or pass its "
    "options through perf(profiler={...})"
)


class Profiler:
    def __init__(self, plan: Plan, device: Device, guard: ProfilerGuard, retries: int = 0) -> None:
        self._retries = retries
        self._plan = plan
        self._device = device
        self._guard = guard
        self._cycles: list[Trace] = []
        self._running = ExitStack()
        self._step_range = ExitStack()
        self._stopped = False
        self._error: Exception | None = None
        self._profile: Any = None
        self.uncounted = UncountedWork()
        self.steps_us: list[float] = []

    def run(
        self, stepper: Stepper, between_steps: Callable[[], None], after_setup: Callable[[], None]
    ) -> Steps[list[Trace]]:
        if self._guard.running:
            raise Unmeasurable(OTHER_PROFILER)
        python_profiler = sys.getprofile()
        self._device.launch_spare_kernels(1)  # whatever that allocates must be older
        with quiet_profiler_logs(), visible_custom_ops(), VisibleKernels() as kernels:
            try:
                with self._our_call():
                    profile = self._profile = self._running.enter_context(self._create())
                self._guard.give_way = self._stop
                for number in range(self._plan.scheduled_steps):
                    self._pad(number)
                    between_steps()  # before the ranks' vote, so that they start together
                    stepper.prepare()
                    kernels.wrap_new()
                    after_setup()
                    self._device.synchronize()
                    self.uncounted.step_begins()
                    began_ns = Clock.wall_ns()
                    # torch's own step range would take in the setup and this loop.
                    self._step_range.enter_context(record_function(labels.STEP))
                    yield from stepper.run()
                    self._step_range.close()
                    self.uncounted.step_ends()
                    if self._stopped:
                        raise Unmeasurable(OTHER_PROFILER)
                    self._device.synchronize()
                    self.steps_us.append((Clock.wall_ns() - began_ns) / 1000)
                    with self._our_call():
                        profile.step()
                    if self._error is not None:
                        raise self._error
            finally:
                self._stop()
                if sys.getprofile() is not python_profiler:  # with_stack removes it
                    sys.setprofile(python_profiler)
        self._profile = None  # it holds kilobytes for each event
        if len(self._cycles) != self._plan.repeat:
            raise Unmeasurable("the profiler gave no trace; run with -s to see its messages")
        return self._cycles

    def region(self, name: str) -> AbstractContextManager[object]:
        return record_function(name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with record_function(labels.PAUSED):
            yield

    @contextmanager
    def unprofiled(self) -> Iterator[None]:
        """Drops operators only: switching a device's tracing off would lose kernel time."""
        toggle = getattr(self._profile, "toggle_collection_dynamic", None)
        if toggle is None or not self._guard.collecting:
            yield
            return
        cpu = self._device.activities[:1]
        with self._our_call():
            toggle(False, cpu)
        try:
            yield
        finally:
            if not self._stopped:
                with self._our_call():
                    toggle(True, cpu)

    def _pad(self, step: int) -> None:
        """Gives the profiler kernels to lose, ahead of the steps' own.

        With some versions of CUPTI, a process's nth profile loses its first n kernels. Ascend can
        lose the first ones that it records.
        """
        plan = self._plan
        since_first = step - plan.skip_first + plan.wait * bool(plan.skip_first_wait)
        place = since_first % (plan.wait + plan.warmup + plan.active) - plan.wait
        count = self._guard.profiles * (place == 0) + _SPARE_KERNELS * (place == plan.warmup)
        if count and step >= plan.skip_first and self._device.has_kernels:
            with record_function(labels.PADDING):
                self._device.launch_spare_kernels(count << self._retries)

    def _create(self) -> AbstractContextManager[Any]:
        options = {"record_shapes": True, "profile_memory": True, **self._plan.profiler}
        return self._device.profile(self._plan.schedule, options, self._cycle_ready)

    def _cycle_ready(self, profile: Any) -> None:
        if self._stopped:  # cut short: its last step is unfinished
            return
        try:
            trace = self._device.read(profile)
            _drop_padding(trace)
            _name_steps(trace)
            mark_regions(trace)
            mark_graphs(trace)
            self._cycles.append(trace)
            if handler := self._plan.profiler.get("on_trace_ready"):
                handler(profile)
        except Exception as error:  # torch_npu would swallow it
            self._error = error

    def _stop(self) -> None:
        self._stopped = True
        self._guard.give_way = None
        self._step_range.close()
        with self._our_call():
            self._running.close()

    @contextmanager
    def _our_call(self) -> Iterator[None]:
        # The user's handler runs in here too, and may want the compiler.
        spare = nullcontext if "on_trace_ready" in self._plan.profiler else compiler_left_unimported
        with self._guard.ours(), spare(), self._device.made_current():
            yield


def _drop_padding(trace: Trace) -> None:
    for padding in [e for e in trace.events if e.name == labels.PADDING and e.kind is Kind.REGION]:
        inside = [
            event
            for event in trace.events
            if event.lane == padding.lane and padding.start_ns <= event.start_ns < padding.end_ns
        ]
        dropped, launched = set(map(id, inside)), {event.correlation for event in inside} - {0}
        trace.events = [
            event
            for event in trace.events
            if id(event) not in dropped and event.correlation not in launched
        ]


def _name_steps(trace: Trace) -> None:
    """Gives each of our step ranges the name of torch's wider one, which it replaces."""
    ours, theirs, events = [], [], []
    for event in trace.events:
        if event.name.startswith(labels.PROFILER_STEP):
            if event.kind is Kind.STEP:
                theirs.append(event)
        elif event.name != labels.STEP:
            events.append(event)
        elif event.kind is Kind.REGION:
            ours.append(event)
    for step in ours:
        for wider in theirs:
            if wider.start_ns <= step.start_ns < wider.end_ns:
                step.name, step.kind = wider.name, Kind.STEP
                events.append(step)
                break
    trace.events, trace.steps_apart = events, True


def emit_ranges(plan: Plan, stepper: Stepper, device: Device, guard: ProfilerGuard) -> Steps[None]:
    """In steps of their own, because torch cannot emit ranges and profile at once."""
    if guard.running:
        raise Unmeasurable(OTHER_PROFILER)
    if not (torch.cuda if plan.ranges == "nvtx" else torch.profiler.itt).is_available():
        raise Unmeasurable(f"this torch cannot emit {plan.ranges} ranges here; remove ranges=")
    emit = getattr(torch.autograd.profiler, f"emit_{plan.ranges}")
    with emit(record_shapes=True):
        for _ in range(plan.active):
            stepper.prepare()
            with record_function(labels.STEP):
                yield from stepper.run()
                device.synchronize()
