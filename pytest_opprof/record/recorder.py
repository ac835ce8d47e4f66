"""One measurement in one process: first steps, the profiled pass, the timed pass."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from statistics import median
from typing import Protocol

import torch

from pytest_opprof.record import explain
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import find_device, traced_activities
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.first_steps import FirstSteps
from pytest_opprof.record.later_steps import LaterSteps, look_further
from pytest_opprof.record.pacing import MIN_ROUNDS, Pace, Pacer
from pytest_opprof.record.plan import DeviceAbsent, Plan, Recording, TooLargeToProfile, Unmeasurable
from pytest_opprof.record.process_state import (
    GarbageLimit,
    manual_gc,
    settle_allocator,
    torch_threads,
)
from pytest_opprof.record.profiling import Profiles, fit_to_size
from pytest_opprof.record.ranks import ONE_PROCESS, Ranks
from pytest_opprof.record.schedule import emit_ranges
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps
from pytest_opprof.record.threads import OtherThreads
from pytest_opprof.record.timed_passes import ClockWatch, TimedPasses
from pytest_opprof.record.torch_private import recompiles
from pytest_opprof.record.torch_private.host_profile import prime_profiler
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.tracers import find_tracer

__tracebackhide__ = True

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
        thorough: bool = True,
        pace: Pace | None = Pacer.run,
        reference: Stepper | None = None,
        wait_for_turn: Callable[[], None] = lambda: None,
        ranks: Ranks = ONE_PROCESS,
    ) -> None:
        """Without `pace` nothing is timed. Without `profile`, only kernels are profiled.

        Unless `thorough`, only the schedule's steps are counted, and on this thread alone.
        """
        self.recording = empty_recording()
        self.plan = plan
        self._stepper = stepper
        self._steppers = [stepper] if reference is None else [stepper, reference]
        self._host = host
        self._profile = profile
        self._thorough = thorough
        self._finds_packages = profile and thorough
        self._workers = 0
        self._pace = pace
        self._ranks = ranks
        self._wait_for_turn = wait_for_turn
        self._first_steps = FirstSteps(plan, self.recording, host.guard)
        self._profiles = Profiles(stepper, Device(), host.guard, self._between_steps)
        self._timed = TimedPasses(
            self.recording, self._steppers, host.guard, self._between_steps, ranks
        )
        self._collect: Callable[[], object] = lambda: None
        self._recompiles = recompiles.RecompileWatch(self.recording)
        self._clock_watch = ClockWatch()

    @property
    def _device(self) -> Device:
        return self._profiles.device

    @property
    def _explains(self) -> bool:
        return self._profile and self.plan.explain

    def run(self) -> Steps[None]:
        """May be closed at any step; `recording` then holds what was finished."""
        recording = self.recording
        if steps := self.plan.max_steps:
            reserved = explain.fewest_steps(self.plan) if self._explains else self._finds_packages
            spare = steps - self.plan.scheduled_steps - _FEWEST_TIMED_BEFORE_EXPLAINING
            for stepper in self._steppers:
                stepper.limit = steps - reserved if spare >= reserved else steps
        try:
            settle_allocator()
            with torch_threads(self.plan.threads):
                recording.threads = torch.get_num_threads()
                yield from self._record()
                yield from self._ranks.agree()
        except OutOfSteps:
            pass
        except Unmeasurable as error:
            recording.unmeasured_reason = str(error)
            recording.device_absent = isinstance(error, DeviceAbsent)
            self._ranks.give_up(str(error))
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
        self._stepper.limit = self.plan.max_steps or math.inf
        if self._explains and not recording.unmeasured_reason:
            self._host.say("finding lines and modules")
            yield from explain.explain(
                self.plan, self._stepper, recording, self._host.guard, self._host.code
            )
        elif self._finds_packages and not recording.unmeasured_reason:
            yield from explain.find_files(self.plan, self._stepper, recording, self._host.code)
        yield from self._ranks.finish()

    def region(self, name: str) -> AbstractContextManager[object]:
        profiler = self._profiles.running
        return profiler.region(name) if profiler else nullcontext()

    def unprofiled(self) -> AbstractContextManager[object]:
        profiler = self._profiles.running
        return profiler.unprofiled() if profiler else nullcontext()

    def paused(self) -> AbstractContextManager[object]:
        if profiler := self._profiles.running:
            return profiler.paused()
        if timer := self._timed.running:
            return timer.paused()
        return nullcontext() if self._stepper.done else self._first_steps.paused()

    def _record(self) -> Steps[None]:
        self._use(find_device(self.plan.device))
        if self._pace and (tracer := find_tracer()):
            raise Unmeasurable(f"{tracer} is slowing Python down; run without it")
        guard = self._host.guard
        if not (guard.primed or guard.running):
            guard.primed = True
            if activities := traced_activities():
                prime_profiler(guard, activities)
        self._host.say("first steps")
        reserved = self.plan.scheduled_steps + (MIN_ROUNDS if self._pace else 0)
        threads = OtherThreads()
        with threads.noting_new_ones():
            yield from self._first_steps.run(self._steppers, reserved)
        yield from self._ranks.agree()  # so that all ranks count the same steps
        if self.plan.device is None:  # the first step may have been the first to use it
            self._use(find_device(None))
        self._fit_to_size()
        if self.plan.ranges:
            yield from emit_ranges(self.plan, self._stepper, self._device, self._host.guard)
        with closing(Clock()) as clock:
            # Before any warm-up, whose length varies, so that every process counts the same steps.
            with manual_gc() as self._collect:
                if self._profile or self._device.has_kernels:
                    yield from self._profiled_pass()
                if self._profile:
                    yield from self._look_further(threads, clock)
                self._collect()
            if self._pace:
                if not self._ranks.several:  # ranks take no turns, and must all decide alike
                    self._workers = len(multiprocessing.active_children()) or threads.are_working
                self._collect = GarbageLimit(self._device.held_bytes).collect_if_exceeded
                yield from self._timed_pass(self._pace, clock)
                if self._device.has_kernels and self.plan.max_steps is None:
                    with manual_gc() as self._collect:
                        yield from self._warm_profile()

    def _fit_to_size(self) -> None:
        recording = self.recording
        try:
            self.plan, notes = fit_to_size(
                self.plan, self._first_steps.operators, recording.first_call
            )
        except TooLargeToProfile as error:
            if not self._pace or self._device.has_kernels or self._ranks.several:
                raise
            self._profile, notes = False, [f"only time was measured: {error}"]
        recording.notes += notes

    def _use(self, device: Device) -> None:
        self._profiles.device = device
        recording = self.recording
        recording.device, recording.device_model = device.type, device.model
        recording.has_kernels, recording.lock_name = device.has_kernels, device.lock_name
        if self._pace or device.type != "cpu":  # nothing disturbs a count, but memory is scarce
            self._host.lock(device.lock_name)

    def _profiled_pass(self) -> Steps[None]:
        self._host.say("profiling")
        recording, profiles = self.recording, self._profiles
        cycles = yield from profiles.take(self.plan)
        if self.plan.device is None and not any(map(self._device.was_used, cycles)):
            self._use(Device())
        if self._device.has_kernels:
            cycles = yield from profiles.retake_while_incomplete(self.plan, cycles)
        self._recompiles.check(self._stepper.done)
        profiles.keep(self.plan, cycles, recording)
        recording.precompiled &= recompiles.ran_compiled(cycles[-1])
        recording.compile_time = self._first_steps.compile_clock.read(cycles)
        # Kernels alone are profiled in a process that has run the test before, as a replica has.
        counts = self._profile and not recording.compiled_at
        if counts and recompiles.ran_eagerly_past_limit(cycles[-1]):
            raise Unmeasurable(
                "a compiled function has reached torch.compile's recompile limit and runs "
                "eagerly; call torch.compiler.reset() at the start of the test"
            )

    def _look_further(self, threads: OtherThreads, clock: Clock) -> Steps[None]:
        recording, stepper, profiles = self.recording, self._stepper, self._profiles
        step_us = median(profiles.last.steps_us)
        later = LaterSteps(
            self.plan, recording, stepper, self._host.code, profiles, self._collect, step_us
        )
        if not self._thorough:
            yield from later.check_for_leak(recording.cycles[-1])
            return
        recording.threads_known = not threads.may_have_worked
        brief = bool(self._pace and stepper.may_stop_early and later.affordable_steps())
        if (yield from self._ranks.agree(brief)):
            yield from self._timed_pass(Pacer.run_briefly, clock)  # in case no more steps come
        self._host.say("watching later steps")
        yield from look_further(later, timed=self._pace is not None, in_job=self._ranks.several)
        self._recompiles.check(stepper.done)

    def _warm_profile(self) -> Steps[None]:
        """Device time comes from a profile, and only now is the device warm."""
        self._host.say("profiling the warm device")
        self._stepper.rewind()
        plan = self.plan.without_handlers()
        cycles = yield from self._profiles.take(plan, before_step=self._wait_for_turn)
        self.recording.warm_cycles = yield from self._profiles.retake_while_incomplete(plan, cycles)

    def _timed_pass(self, pace: Pace, clock: Clock) -> Steps[None]:
        self._host.say("timing")
        yield from self._timed.run(
            pace, clock, self._device, cold_cache=self.plan.cold_cache, workers=self._workers
        )
        self._recompiles.check(self._stepper.done)

    def _between_steps(self) -> None:
        self._clock_watch.read(self._device)
        self._collect()
        self._recompiles.check(self._stepper.done)

    def _conclude(self) -> str | None:
        """Keeps the timed rounds. Says so if there were too few steps."""
        recording = self.recording
        lacks_profile = (self._profile or self._device.has_kernels) and not recording.cycles
        if lacks_profile or (self._pace and not self._timed.complete):
            needed = self.plan.scheduled_steps + (MIN_ROUNDS if self._pace else 0)
            if self._stepper.left < 1:
                advice = f"raise max_steps to {max(needed, recording.steps + MIN_ROUNDS)} or more"
            else:
                advice = "pass items that can be iterated again, such as a list, and do not break"
            return f"too few steps: {recording.steps} finished; {advice}"
        if self._timed.complete:
            recording.notes += self._clock_watch.notes()
            self._timed.keep()
        return None
