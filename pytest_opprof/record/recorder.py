"""One measurement in one process: first steps, the profiled pass, the timed pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Protocol

import torch

from pytest_opprof.record import dynamo, explain
from pytest_opprof.record.devices import find_device
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.explain.code import UserCode
from pytest_opprof.record.plan import Plan, Recording, Unmeasurable
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.profiler.leaks import leak_check_plan
from pytest_opprof.record.profiler.ranges import emit_ranges
from pytest_opprof.record.profiler.scheduled import OTHER_PROFILER, Profiler
from pytest_opprof.record.steady import manual_gc, steady_allocator, torch_threads
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps
from pytest_opprof.record.timing.clock import Clock
from pytest_opprof.record.timing.pacing import MIN_ROUNDS, Pace, Pacer, drift
from pytest_opprof.record.timing.throttling import ClockWatch
from pytest_opprof.record.timing.timer import Timer, to_timing
from pytest_opprof.record.timing.tracers import TIMING_BEGINS, find_tracer
from pytest_opprof.trace.launches import count_lost_in_steps
from pytest_opprof.trace.model import Trace

__tracebackhide__ = True

_MOST_FIRST_STEPS = 4
_RETRIES = 2
_FEWEST_TIMED_BEFORE_EXPLAINING = 10


class Host(Protocol):
    """What a recorder needs from whoever runs it."""

    guard: ProfilerGuard
    code: UserCode

    def lock(self, name: str) -> None: ...

    def say(self, phase: str) -> None: ...


def empty_recording(unmeasured_reason: str | None = None) -> Recording:
    return Recording(
        torch_version=str(torch.__version__).partition("+")[0], unmeasured_reason=unmeasured_reason
    )


class Recorder:
    def __init__(
        self,
        plan: Plan,
        stepper: Stepper,
        host: Host,
        *,
        profile: bool = True,
        pace: Pace | None = Pacer.run,
        reference: Stepper | None = None,
    ) -> None:
        """Without `pace` nothing is timed. Without `profile`, only kernels are profiled."""
        self.recording = empty_recording()
        self.plan = plan
        self._stepper = stepper
        self._steppers = [stepper] if reference is None else [stepper, reference]
        self._host = host
        self._profile = profile
        self._explains = profile and plan.explain
        self._pace = pace
        self._device = Device()
        self._profiler: Profiler | None = None
        self._pacer: Pacer | None = None
        self._collect: Callable[[], object] = lambda: None
        self._recompiles = dynamo.RecompileWatch(self.recording)
        self._clock_watch = ClockWatch()

    def run(self) -> Steps[None]:
        """May be closed at any step; `recording` then holds what was finished."""
        recording = self.recording
        if steps := self.plan.max_steps:
            reserved = explain.fewest_steps(self.plan) if self._explains else 0
            spare = steps - self.plan.scheduled_steps - _FEWEST_TIMED_BEFORE_EXPLAINING
            for stepper in self._steppers:
                stepper.limit = steps - reserved if spare >= reserved else steps
        try:
            with torch_threads(self.plan.threads), steady_allocator():
                recording.threads = torch.get_num_threads()
                yield from self._record()
        except OutOfSteps:
            pass
        except Unmeasurable as error:
            recording.unmeasured_reason = str(error)
            # The test still gets its result.
            for stepper in self._steppers:
                if not stepper.done:
                    yield from stepper.once()
        except Exception as error:
            recording.unmeasured_reason = f"a step raised {type(error).__name__}"
            raise
        finally:
            recording.steps = self._stepper.done
            recording.unmeasured_reason = recording.unmeasured_reason or self._conclude()
        if self._explains and not recording.unmeasured_reason:
            self._host.say("finding lines and modules")
            self._pacer = None
            self._stepper.limit = self.plan.max_steps or math.inf
            yield from explain.explain(
                self.plan, self._stepper, recording, self._host.guard, self._host.code
            )

    def region(self, name: str) -> AbstractContextManager[object]:
        return self._profiler.region(name) if self._profiler else nullcontext()

    def unprofiled(self) -> AbstractContextManager[object]:
        return self._profiler.unprofiled() if self._profiler else nullcontext()

    def paused(self) -> AbstractContextManager[object]:
        if self._profiler:
            return self._profiler.paused()
        timers = self._pacer.timers if self._pacer else ()
        return next((timer.paused() for timer in timers if timer.running), nullcontext())

    def _record(self) -> Steps[None]:
        self._use(find_device(self.plan.device))
        if self._pace and (tracer := find_tracer()):
            raise Unmeasurable(f"{tracer} is slowing Python down; run without it")
        yield from self._first_steps()
        if self.plan.device is None:  # the first step may have been the first to use it
            self._use(find_device(None))
        if self.plan.ranges:
            yield from emit_ranges(self.plan, self._stepper, self._device, self._host.guard)
        # Before any warm-up, whose length varies, so that every process counts the same steps.
        if self._profile or self._device.has_kernels:
            with manual_gc() as self._collect:
                yield from self._profiled_pass()
        if self._pace:
            with closing(Clock()) as clock, manual_gc() as self._collect:
                yield from self._timed_pass(self._pace, clock)
                if self._device.has_kernels and self.plan.max_steps is None:
                    yield from self._warm_profile()

    def _use(self, device: Device) -> None:
        self._device = device
        recording = self.recording
        recording.device, recording.device_model = device.type, device.model
        recording.has_kernels, recording.lock_name = device.has_kernels, device.lock_name
        self._host.lock(device.lock_name)

    def _first_steps(self) -> Steps[None]:
        """Lets lazy set-up and compilation finish before a profiler is prepared."""
        self._host.say("first steps")
        reserved = self.plan.scheduled_steps + (MIN_ROUNDS if self._pace else 0)
        frames = frames_at_start = dynamo.frames_compiled()
        for number in range(_MOST_FIRST_STEPS):
            if self._stepper.left <= reserved:
                break
            for stepper in self._steppers:
                yield from stepper.step()
            frames, frames_before = dynamo.frames_compiled(), frames
            if number and frames == frames_before:
                break
        self.recording.precompiled = frames == frames_at_start
        self.recording.notes += dynamo.abandoned_frames(frames - frames_at_start)

    def _profiled_pass(self) -> Steps[None]:
        self._host.say("profiling")
        recording = self.recording
        profiler = Profiler(self.plan, self._device, self._host.guard)
        cycles = yield from self._run_profiler(profiler)
        if self.plan.device is None and not any(map(self._device.was_used, cycles)):
            self._use(Device())
        if self._device.has_kernels:
            cycles = yield from self._retry_while_incomplete(cycles)
        recording.cycles = [self._label(trace) for trace in cycles]
        # A device that reports no blocks has not thereby allocated none.
        recording.has_memory = bool(self.plan.profiler.get("profile_memory", True)) and (
            self._device.type in ("cpu", "cuda")
            or any(one.on_device for trace in cycles for one in trace.allocations)
        )
        if not self._profile:
            return
        recording.precompiled &= dynamo.ran_compiled(cycles[-1])
        if not recording.compiled_at and dynamo.ran_eagerly_past_limit(cycles[-1]):
            raise Unmeasurable(
                "a compiled function has reached torch.compile's recompile limit and runs "
                "eagerly; call torch.compiler.reset() at the start of the test"
            )
        threaded = recording.threads > 1 or self._device.has_kernels
        recording.notes += profiler.uncounted.notes(torch_has_threads=threaded)
        plan = leak_check_plan(cycles[-1])
        if plan and self._stepper.left >= plan.scheduled_steps + MIN_ROUNDS:
            profiler = Profiler(plan, self._device, self._host.guard)
            for trace in (yield from self._run_profiler(profiler)):
                recording.leak_check = self._label(trace)

    def _warm_profile(self) -> Steps[None]:
        """Device time comes from a profile, and only now is the device warm."""
        self._host.say("profiling the warm device")
        self._stepper.rewind()
        profiler = Profiler(self.plan.without_handlers(), self._device, self._host.guard)
        cycles = yield from self._retry_while_incomplete((yield from self._run_profiler(profiler)))
        self.recording.warm_cycles = [self._label(trace) for trace in cycles]

    def _retry_while_incomplete(self, cycles: list[Trace]) -> Steps[list[Trace]]:
        """The first kernels of a profile are sometimes lost. Keeps the best attempt."""
        plan = self.plan.without_handlers()
        lost = sum(map(count_lost_in_steps, cycles))
        for _ in range(_RETRIES):
            if not lost or self._stepper.left < plan.scheduled_steps + MIN_ROUNDS:
                break
            again = yield from self._run_profiler(Profiler(plan, self._device, self._host.guard))
            if (now_lost := sum(map(count_lost_in_steps, again))) < lost:
                cycles, lost = again, now_lost
        return cycles

    def _run_profiler(self, profiler: Profiler) -> Steps[list[Trace]]:
        def between_steps() -> None:
            self._between_steps()
            if self.plan.cold_cache:
                self._device.flush_cache()

        self._profiler = profiler
        try:
            return (yield from profiler.run(self._stepper, between_steps))
        finally:
            self._profiler = None
            self._recompiles.check(self._stepper.done)

    def _label(self, trace: Trace) -> Trace:
        trace.device, trace.device_model = self._device.type, self._device.model
        return trace

    def _timed_pass(self, pace: Pace, clock: Clock) -> Steps[None]:
        self._host.say("timing")
        guard = self._host.guard
        starts = guard.starts
        yield TIMING_BEGINS
        yield from pace(self._new_pacer(clock))
        self._recompiles.check(self._stepper.done)
        if guard.running or guard.starts != starts:
            raise Unmeasurable(OTHER_PROFILER)

    def _new_pacer(self, clock: Clock) -> Pacer:
        cold = self.plan.cold_cache
        timers = [
            Timer(stepper, self._device, clock, cold_cache=cold, between_rounds=self._between_steps)
            for stepper in self._steppers
        ]
        self._pacer = Pacer(timers)
        return self._pacer

    def _between_steps(self) -> None:
        self._clock_watch.read(self._device)
        self._collect()
        self._recompiles.check(self._stepper.done)

    def _conclude(self) -> str | None:
        """Keeps the timed rounds. Says so if there were too few steps."""
        recording = self.recording
        kept = self._pacer.kept() if self._pacer else [[]]
        lacks_profile = (self._profile or self._device.has_kernels) and not recording.cycles
        if lacks_profile or (self._pace and len(kept[0]) < MIN_ROUNDS):
            needed = self.plan.scheduled_steps + (MIN_ROUNDS if self._pace else 0)
            if self._stepper.left < 1:
                advice = f"raise max_steps to {needed} or more"
            else:
                advice = "pass items that can be iterated again, such as a list, and do not break"
            return f"too few steps: {recording.steps} finished; {advice}"
        if self._pacer:
            recording.notes += self._clock_watch.notes()
            recording.warm_steps = self._pacer.steps_until_steady()
            recording.timing = to_timing(kept[0])
            recording.reference = to_timing(kept[1]) if kept[1:] else None
            if change := drift(kept[0]):
                recording.notes.append(
                    f"step time drifted by {change:+.0%} while it was timed; if steps change "
                    "their inputs or state, reset them in setup="
                )
        return None
