"""The profiled pass: the test's schedule, one trace per cycle."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.profiler import record_function

from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.dynamo import mark_graph_breaks
from pytest_opprof.record.events import read_profile
from pytest_opprof.record.plan import Plan, Unmeasurable
from pytest_opprof.record.quiet import quiet_profiler_logs
from pytest_opprof.record.rivals import Rivals
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Kind, Trace

__tracebackhide__ = True

RIVAL_PROFILER = (
    "another profiler was running, and torch allows one at a time. Remove it, or pass its "
    "options through perf(profiler={...})"
)


def profiler_options() -> list[str]:
    """What `perf(profiler={...})` may hold on this version of torch."""
    accepted = inspect.signature(torch.profiler.profile).parameters
    # A post-processing timeout would silently cut the events short.
    return sorted(set(accepted) - {"schedule", "activities", "post_processing_timeout_s"})


class Profiler:
    def __init__(self, plan: Plan, device: Device, rivals: Rivals) -> None:
        self._plan = plan
        self._device = device
        self._rivals = rivals
        self._cycles: list[Trace] = []
        self._running = ExitStack()
        self._step_range = ExitStack()
        self._stopped = False
        self._wall_ns = self._other_threads_ns = 0

    @property
    def other_threads_share(self) -> float:
        """CPU time of the threads that the profiler does not see, over the steps' wall time."""
        return self._other_threads_ns / max(self._wall_ns, 1)

    def run(self, stepper: Stepper, between_steps: Callable[[], None]) -> Steps[list[Trace]]:
        if self._rivals.running:
            raise Unmeasurable(RIVAL_PROFILER)
        python_profiler = sys.getprofile()
        with quiet_profiler_logs():
            try:
                with self._our_call():
                    profile = self._running.enter_context(self._create())
                self._rivals.give_way = self._stop
                for _ in range(self._plan.scheduled_steps):
                    stepper.prepare()
                    between_steps()
                    self._device.synchronize()
                    # torch's own step range would take in the setup and this loop.
                    self._step_range.enter_context(record_function(labels.STEP))
                    self._tally(-1)
                    yield from stepper.run()
                    self._tally(+1)
                    self._step_range.close()
                    if self._stopped:
                        raise Unmeasurable(RIVAL_PROFILER)
                    self._device.synchronize()
                    with self._our_call():
                        profile.step()
            finally:
                self._stop()
                if sys.getprofile() is not python_profiler:  # with_stack removes it
                    sys.setprofile(python_profiler)
        return self._cycles

    def region(self, name: str) -> AbstractContextManager[object]:
        # torch refuses lone surrogates and cuts a name at NUL.
        return record_function(name.encode(errors="replace").decode().replace("\0", " "))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with record_function(labels.PAUSED):
            yield

    def _tally(self, sign: int) -> None:
        self._wall_ns += sign * Clock.wall_ns()
        self._other_threads_ns += sign * (Clock.process_ns() - Clock.thread_ns())

    def _create(self) -> torch.profiler.profile:
        plan = self._plan
        # Passed only when set, because older torch lacks it.
        extra = {"skip_first_wait": plan.skip_first_wait} if plan.skip_first_wait else {}
        schedule = torch.profiler.schedule(
            wait=plan.wait,
            warmup=plan.warmup,
            active=plan.active,
            repeat=plan.repeat,
            skip_first=plan.skip_first,
            **extra,
        )
        options: dict[str, Any] = {"record_shapes": True, "profile_memory": True, **plan.profiler}
        options["on_trace_ready"] = self._cycle_ready
        return torch.profiler.profile(
            activities=self._device.activities, schedule=schedule, **options
        )

    def _cycle_ready(self, profile: torch.profiler.profile) -> None:
        if self._stopped:  # cut short: its last step is unfinished
            return
        trace = read_profile(profile)
        _name_steps(trace)
        mark_graph_breaks(trace)
        self._cycles.append(trace)
        if handler := self._plan.profiler.get("on_trace_ready"):
            handler(profile)

    def _stop(self) -> None:
        self._stopped = True
        self._rivals.give_way = None
        self._step_range.close()
        with self._our_call():
            self._running.close()

    @contextmanager
    def _our_call(self) -> Iterator[None]:
        with self._rivals.ours(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield


def _name_steps(trace: Trace) -> None:
    """Gives each of our step ranges the name of torch's wider one, which it replaces."""
    ours, theirs, events = [], [], []
    for event in trace.events:
        if event.name.startswith("ProfilerStep#"):
            if event.kind is Kind.REGION:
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
    trace.events = events
