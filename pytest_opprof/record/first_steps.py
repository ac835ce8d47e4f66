"""The first steps, in which lazy set-up and compilation finish before anything is measured."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from torch.profiler import record_function

from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import find_device
from pytest_opprof.record.plan import Plan
from pytest_opprof.record.recording import Recording
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.dispatch import is_in_backward
from pytest_opprof.record.torch_private.dynamo import (
    CompileClock,
    FrameWatch,
    abandoned_frames,
    compiler_in_use,
    keep_records,
)
from pytest_opprof.record.torch_private.fake import is_fake_mode_on
from pytest_opprof.record.torch_private.host_profile import HostProfile
from pytest_opprof.record.torch_private.inductor import ready_inductor
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.torch_private.results import is_costly_to_keep
from pytest_opprof.record.torch_private.storages import StorageWatch
from pytest_opprof.record.total_memory import WatchedStepper
from pytest_opprof.traces import labels

__tracebackhide__ = True

_MOST_STEPS = 4  # a function may compile again for its second shape, and again for its third
_PROFILED_CPU_S = 0.1  # at a microsecond an operator, this bounds the profile's time and memory
_RETRY_CPU_S = 0.01
_MAY_BE_LARGE_US = 25_000  # a quicker step cannot call enough operators to matter


class FirstSteps:
    def __init__(self, plan: Plan, recording: Recording, guard: ProfilerGuard) -> None:
        #: Has followed the second step, if the first gave a reason.
        self.watch: StorageWatch | None = None
        self.compile_clock = CompileClock()
        self._plan = plan
        self._recording = recording
        self._guard = guard
        self._paused_ns = 0

    def run(self, steppers: Sequence[Stepper], reserved: int) -> Steps[None]:
        """Leaves `reserved` steps for measuring."""
        main, *others = steppers
        ready_inductor()
        keep_records()
        frames, compiled = FrameWatch(), False
        for number in range(_MOST_STEPS):
            if main.left <= reserved:
                break
            if number:
                yield from self._later_call(main, compiled=compiled)
            else:
                yield from self._first_call(main)
            for stepper in others:
                yield from stepper.step()
            if not number and self._plan.max_steps is None:
                for stepper in steppers:
                    stepper.forget_result_if(is_costly_to_keep)
            compiled |= (compiled_again := frames.look())
            self._recording.notes += abandoned_frames(frames.latest)
            if number and not compiled_again:
                break
        self._recording.compiled.beforehand = not compiled

    @contextmanager
    def paused(self) -> Iterator[None]:
        began_ns = Clock.wall_ns()
        with record_function(labels.PAUSED):
            yield
        self._paused_ns += Clock.wall_ns() - began_ns

    def _first_call(self, stepper: Stepper) -> Steps[None]:
        # The compiler tunes its kernels differently under a profiler.
        counts = self._plan.count_first_call and not compiler_in_use() and _has_cpu_alarm()
        profile = HostProfile(self._guard) if counts and not self._guard.running else None
        stepper.prepare()
        find_device(self._plan.device).synchronize()
        modules = set(sys.modules)
        alarm = _cpu_alarm(profile.record_no_more) if profile else nullcontext()
        with closing(Clock()) as clock, profile or nullcontext(), alarm:
            began_ns = clock.wall_ns() - clock.delay_ns()
            yield from stepper.run()
            find_device(self._plan.device).synchronize()
            spent_ns = clock.wall_ns() - clock.delay_ns() - began_ns - self._paused_ns
        self._recording.first_call.time_us = max(round(spent_ns / 1000, 1), 0.1)
        imported = (name for name in sys.modules.keys() - modules if name.isprintable())
        self._recording.first_call.imports = sorted(
            name for name in imported if "." not in name or name.rpartition(".")[0] in modules
        )
        if profile and not compiler_in_use():
            self._recording.first_call.trace = profile.read()

    def _later_call(self, stepper: Stepper, *, compiled: bool) -> Steps[None]:
        slow = (self._recording.first_call.time_us or 0) > _MAY_BE_LARGE_US
        # Run eagerly, code that was compiled beforehand may not fit a device.
        may_not_fit = compiler_in_use() and find_device(self._plan.device).type != "cpu"
        may_be_large = slow and self._plan.may_watch_operators and not (compiled or may_not_fit)
        if may_be_large or is_fake_mode_on():
            yield from self.watch_a_step(stepper)
        else:
            yield from stepper.step()

    def watch_a_step(self, stepper: Stepper) -> Steps[None]:
        """Shows how large it is, and whether its tensors hold data."""
        watch = self.watch = StorageWatch()
        try:
            yield from WatchedStepper(stepper, watch).step()
        finally:
            if not watch.saw_no_data:
                watch.forget_all()


def _has_cpu_alarm() -> bool:
    return (
        hasattr(signal, "setitimer")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL
    )


@contextmanager
def _cpu_alarm(ring: Callable[[], None]) -> Iterator[None]:
    """A signal, because only the thread that started a profiler can switch it off."""

    def ring_if_safe(*_: object) -> None:
        # Backward puts the thread's state back when it ends. A profiler that was switched off
        # inside it would stay on for good, and every later profile would hold each event twice.
        if is_in_backward():
            signal.setitimer(signal.ITIMER_VIRTUAL, _RETRY_CPU_S)
        else:
            ring()

    signal.signal(signal.SIGVTALRM, ring_if_safe)
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PROFILED_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
