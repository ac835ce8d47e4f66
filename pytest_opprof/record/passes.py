"""The passes of a measurement, and the bench that they share. `PASSES` lists them in order."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import NamedTuple, Protocol

from pytest_opprof.record import explain
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import find_device, traced_activities
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.first_steps import FirstSteps
from pytest_opprof.record.later_steps import LaterSteps, look_further
from pytest_opprof.record.pacing import MIN_ROUNDS, Pace, Pacer, Turns
from pytest_opprof.record.plan import TIME, Pass, Plan, TooLargeToProfile, Unmeasurable
from pytest_opprof.record.process_state import GarbageLimit, manual_gc
from pytest_opprof.record.profiling import Profiles, fit_to_size
from pytest_opprof.record.ranks import Ranks
from pytest_opprof.record.recording import Recording
from pytest_opprof.record.schedule import emit_ranges
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps
from pytest_opprof.record.threads import OtherThreads
from pytest_opprof.record.timed_passes import ClockWatch, TimedPasses
from pytest_opprof.record.torch_private import recompiles
from pytest_opprof.record.torch_private.host_profile import prime_profiler
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.torch_private.storages import StorageWatch
from pytest_opprof.record.total_memory import WatchedStepper, read_memory
from pytest_opprof.record.tracers import find_tracer

__tracebackhide__ = True


FEWEST_TIMED = 10  # steps, which no optional pass may take from timing under max_steps


class Host(Protocol):
    """What a measurement needs from whoever runs it."""

    guard: ProfilerGuard
    code: UserCode

    def lock(self, name: str) -> None: ...

    def say(self, phase: str) -> None: ...


class Bench:
    def __init__(
        self,
        plan: Plan,
        passes: Iterable[Pass],
        steppers: Sequence[Stepper],
        recording: Recording,
        host: Host,
        turns: Turns,
        ranks: Ranks,
    ) -> None:
        """A second stepper is the function that a speedup is over."""
        self.plan = plan
        self.passes = frozenset(passes)
        self.steppers = steppers
        self.stepper = steppers[0]
        self.recording = recording
        self.host = host
        self.turns = turns
        self.ranks = ranks
        self.first_steps = FirstSteps(plan, recording, host.guard)
        self.profiles = Profiles(self.stepper, Device(), host.guard, self._between_steps)
        self.timed = TimedPasses(recording, steppers, host.guard, self._between_steps, ranks)
        self.collect_garbage: Callable[[], object] = lambda: None
        self.clock_watch = ClockWatch()
        self.threads = OtherThreads()
        self._recompiles = recompiles.RecompileWatch(recording)

    @property
    def device(self) -> Device:
        return self.profiles.device

    @property
    def is_timed(self) -> bool:
        return Pass.TIME in self.passes

    @property
    def fewest_steps(self) -> int:
        """For a verdict."""
        return self.plan.scheduled_steps + (MIN_ROUNDS if self.is_timed else 0)

    def use(self, device: Device) -> None:
        self.profiles.device = device
        recording = self.recording
        recording.device, recording.device_model = device.type, device.model
        recording.has_kernels, recording.lock_name = device.has_kernels, device.lock_name
        if self.is_timed or device.type != "cpu":  # nothing disturbs a count, but memory is scarce
            self.host.lock(device.lock_name)

    def note_recompiles(self) -> None:
        self._recompiles.check(self.stepper.done)

    def _between_steps(self) -> None:
        self.clock_watch.read(self.device)
        self.collect_garbage()
        self.note_recompiles()


def take_first_steps(bench: Bench) -> Steps[None]:
    """Every measurement begins with these."""
    plan, guard = bench.plan, bench.host.guard
    bench.use(find_device(plan.device))
    if bench.is_timed and (tracer := find_tracer()):
        raise Unmeasurable(f"{tracer} is slowing Python down; run without it")
    if not (guard.primed or guard.running):
        guard.primed = True
        if activities := traced_activities():
            prime_profiler(guard, activities)

    bench.host.say("first steps")
    bench.threads = OtherThreads()
    with bench.threads.noting_new_ones():
        yield from bench.first_steps.run(bench.steppers, bench.fewest_steps)
    yield from bench.ranks.agree()  # so that all ranks count the same steps
    if not _go_without_data(bench) and plan.device is None:  # a step may be the first to use it
        bench.use(find_device(None))
    bench.recording.device_bytes = bench.device.allocated_bytes()
    _fit_to_size(bench)
    if plan.ranges:
        yield from emit_ranges(bench.plan, bench.stepper, bench.device, guard)


def _go_without_data(bench: Bench) -> bool:
    """If the watched step had none. Such a step takes no real time, and does the same each time."""
    if not ((watch := bench.first_steps.watch) and watch.saw_no_data):
        return False
    bench.recording.no_data = watch.marks = True
    bench.use(Device())
    bench.profiles.storages = watch
    bench.passes = frozenset({Pass.COUNTS}) | (bench.passes & {Pass.LINES})
    plan = replace(bench.plan, device="cpu", needs_counts=True, cold_cache=False)
    bench.plan = replace(plan, warmup=0, active=1) if plan.schedule == Plan().schedule else plan
    return True


def _fit_to_size(bench: Bench) -> None:
    first_call, watch = bench.recording.first_call.trace, bench.first_steps.watch
    try:
        bench.plan, notes = fit_to_size(bench.plan, watch.operators if watch else 0, first_call)
    except TooLargeToProfile as error:
        if not bench.is_timed or bench.device.has_kernels or bench.ranks.several:
            raise
        bench.passes, notes = TIME, [f"only time was measured: {error}"]
    bench.recording.notes += notes


def _run_schedule(bench: Bench) -> Steps[None]:
    plan, recording, profiles = bench.plan, bench.recording, bench.profiles
    with manual_gc() as bench.collect_garbage:
        cycles = yield from profiles.take(plan)
        if plan.device is None and not any(map(bench.device.was_used, cycles)):
            bench.use(Device())
        if bench.device.has_kernels:
            cycles = yield from profiles.retake_while_incomplete(plan, cycles)
        bench.collect_garbage()
    bench.note_recompiles()
    profiles.keep(plan, cycles, recording)
    recording.compiled.beforehand &= recompiles.ran_compiled(cycles[-1])
    recording.compiled.time = bench.first_steps.compile_clock.read(cycles)


def _count(bench: Bench) -> Steps[None]:
    recording, first_steps = bench.recording, bench.first_steps
    if not recording.no_data:
        yield from _run_schedule(bench)
        trace = recording.scheduled.cycles[-1]
        unwatched = first_steps.watch is None and not recording.has_kernels
        may_watch = bench.plan.may_watch_operators or not trace.allocations
        if trace.may_lack_data and unwatched and may_watch and bench.stepper.left > 1:
            yield from first_steps.watch_a_step(bench.stepper)
            _go_without_data(bench)
    if watch := bench.profiles.storages:
        since = len(watch.changes)
        yield from _run_schedule(bench)
        recording.memory = read_memory(watch, None, since)
        watch.forget_all()
    if not recording.compiled.at_steps and recompiles.ran_eagerly_past_limit(
        recording.scheduled.cycles[-1]
    ):
        raise Unmeasurable(
            "a compiled function has reached torch.compile's recompile limit and runs "
            "eagerly; call torch.compiler.reset() at the start of the test"
        )


def _later_steps(bench: Bench) -> LaterSteps:
    return LaterSteps(
        bench.plan,
        bench.recording,
        bench.stepper,
        bench.host.code,
        bench.profiles,
        bench.collect_garbage,
        median(bench.profiles.last.steps_us),
    )


def _check_for_leaks(bench: Bench) -> Steps[None]:
    with manual_gc() as bench.collect_garbage:
        yield from _later_steps(bench).check_for_leak(bench.recording.scheduled.cycles[-1])
        bench.collect_garbage()


def _watch_later_steps(bench: Bench) -> Steps[None]:
    bench.recording.others.threads_known = not bench.threads.may_have_worked
    with manual_gc() as bench.collect_garbage:
        later = _later_steps(bench)
        may_end = bench.is_timed and bench.stepper.may_stop_early and later.affordable_steps()
        if (yield from bench.ranks.agree(bool(may_end))):  # in case no more steps come
            yield from _time_rounds(bench, Pacer.run_briefly, workers=0)
        yield from look_further(later, timed=bench.is_timed, in_job=bench.ranks.several)
        bench.note_recompiles()
        bench.collect_garbage()


def _find_total_memory(bench: Bench) -> Steps[None]:
    """Before timing, whose length varies, since a cache may grow with every step."""
    recording, watch = bench.recording, StorageWatch()
    steps = recording.later.steps_to_see_all
    # Run eagerly, compiled code may not fit a device.
    may_not_fit = recording.has_kernels and recompiles.ran_compiled(recording.scheduled.cycles[-1])
    has_room = bench.stepper.left >= steps + (FEWEST_TIMED if bench.is_timed else 0)
    if may_not_fit or not (bench.plan.explain and recording.scheduled.has_memory and has_room):
        return
    try:
        with manual_gc() as collect:
            for _ in range(steps):
                collect()
                yield from WatchedStepper(bench.stepper, watch).step()
            recording.memory = read_memory(watch, bench.device.type)
    except (OutOfSteps, Unmeasurable):
        raise
    except Exception as error:  # not all code bears a dispatch mode
        recording.notes.append(explain.describe_error("counts total memory", error))
    finally:
        watch.forget_all()


def _time(bench: Bench) -> Steps[None]:
    if bench.device.has_kernels and not bench.recording.scheduled.cycles:
        yield from _run_schedule(bench)  # a device's time comes from a profile
    workers = 0
    if not bench.ranks.several:  # ranks take no turns, and must all decide alike
        workers = len(multiprocessing.active_children()) or bench.threads.are_working
    bench.collect_garbage = GarbageLimit(bench.device.held_bytes).collect_if_exceeded
    yield from _time_rounds(bench, bench.turns.pace, workers)
    if bench.device.has_kernels and bench.plan.max_steps is None:
        yield from _profile_warm_device(bench)


def _time_rounds(bench: Bench, pace: Pace, workers: int) -> Steps[None]:
    with closing(Clock()) as clock:
        yield from bench.timed.run(
            pace, clock, bench.device, cold_cache=bench.plan.cold_cache, workers=workers
        )
    bench.note_recompiles()


def _profile_warm_device(bench: Bench) -> Steps[None]:
    bench.stepper.rewind()
    plan, profiles = bench.plan.without_handlers(), bench.profiles
    with manual_gc() as bench.collect_garbage:
        cycles = yield from profiles.take(plan, before_step=bench.turns.wait)
        cycles = yield from profiles.retake_while_incomplete(plan, cycles)
    bench.recording.timed.warm_cycles = cycles


def _find_lines(bench: Bench) -> Steps[None]:
    plan, host = bench.plan, bench.host
    if plan.explain:
        yield from explain.explain(plan, bench.stepper, bench.recording, host.guard, host.code)
    else:
        yield from explain.find_files(plan, bench.stepper, bench.recording, host.code)


class Procedure(NamedTuple):
    phase: str  # for the progress line
    run: Callable[[Bench], Steps[None]]
    #: A pass that no verdict needs has this many steps kept for it under max_steps, if they fit.
    spare_steps: Callable[[Plan], int] | None = None


#: Counting comes before warm-up, whose length varies, so that all processes count the same steps.
PASSES = {
    Pass.COUNTS: Procedure("profiling", _count),
    Pass.LEAKS: Procedure("looking for leaks", _check_for_leaks),
    Pass.LATER_STEPS: Procedure("watching later steps", _watch_later_steps),
    Pass.TOTAL_MEMORY: Procedure("counting total memory", _find_total_memory),
    Pass.TIME: Procedure("timing", _time),
    Pass.LINES: Procedure("finding lines and modules", _find_lines, explain.fewest_steps),
}
