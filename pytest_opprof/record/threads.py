"""Finds the work that a step hands to other Python threads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.profiler import record_function

from pytest_opprof.record.clock import WOKE_NS, Clock
from pytest_opprof.record.plan import Plan
from pytest_opprof.record.profiling import Profiles
from pytest_opprof.record.recording import OTHER_THREADS, Recording
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.kineto_events import all_threads_options
from pytest_opprof.traces import labels

__tracebackhide__ = True

_POLL_S = 0.02  # longer than a runnable thread waits for a busy core
_IDLE_SHARE = 0.05
_MOST_POLLS = 100
_STEPS = 3  # which must all hand over the same work
_FEWEST_STEPS_LEFT = 16  # under max_steps, timing comes first


class OtherThreads:
    def __init__(self) -> None:
        self.started: list[threading.Thread] = []
        self._cpu_ns = Clock.other_threads_ns()

    @contextmanager
    def noting_new_ones(self) -> Iterator[None]:
        before = threading.getprofile()

        def note(*_: Any) -> None:
            self.started.append(threading.current_thread())
            sys.setprofile(before)

        threading.setprofile(note)
        try:
            yield
        finally:
            threading.setprofile(before)

    @property
    def may_have_worked(self) -> bool:
        return bool(self.started) or self.are_working

    @property
    def are_working(self) -> bool:
        """Whether there are threads that outlive a step, and that have not just slept."""
        exist = any(
            thread is not threading.current_thread() and not thread.name.startswith("opprof")
            for thread in threading.enumerate()
        )
        return exist and Clock.other_threads_ns() - self._cpu_ns > WOKE_NS


def wait_until_idle() -> bool:
    """False if other threads are still busy after two seconds."""
    for _ in range(_MOST_POLLS):
        before_ns = Clock.other_threads_ns()
        threading.Event().wait(_POLL_S)
        if Clock.other_threads_ns() - before_ns < _IDLE_SHARE * _POLL_S * 1e9:
            return True
    return False


class AwaitingStepper(Stepper):
    """Makes each step last until the other threads are idle."""

    def __init__(self, stepper: Stepper) -> None:
        super().__init__()
        self._stepper = stepper
        self.all_idle = True
        self.started_threads = False
        self.left_running = False  # a thread that a step started outlived it
        self.cpu_in_steps_ns = self.cpu_after_steps_ns = 0

    def prepare(self) -> None:
        self._stepper.prepare()

    def run(self, count: int = 1) -> Steps[None]:
        threads, began_ns = OtherThreads(), Clock.other_threads_ns()
        with threads.noting_new_ones():
            before = set(threading.enumerate())
            yield from self._stepper.run(count)
            self.left_running |= bool(set(threading.enumerate()) - before)
        ended_ns = Clock.other_threads_ns()
        with record_function(labels.WAITING):
            self.all_idle = self.all_idle and wait_until_idle()
        self.started_threads |= bool(threads.started)
        self.cpu_in_steps_ns += ended_ns - began_ns
        self.cpu_after_steps_ns += Clock.other_threads_ns() - ended_ns


def count_other_threads(
    recording: Recording,
    stepper: Stepper,
    profiles: Profiles,
    *,
    torch_has_threads: bool,
) -> Steps[None]:
    """torch's own threads work for operators that are counted, so their CPU time says nothing."""
    options = all_threads_options() if recording.device != "npu" else None
    if stepper.left < _FEWEST_STEPS_LEFT:
        return
    # Stopping a profile of all threads is unsafe while one of them is inside an operator.
    if not wait_until_idle():
        recording.others.unseen = OTHER_THREADS
        return
    awaiting = AwaitingStepper(stepper)
    plan = Plan(warmup=0, active=_STEPS, profiler=options or {})
    (trace,) = yield from profiles.take(plan, awaiting)
    if options and awaiting.all_idle:
        recording.others.trace, recording.others.threads_known = trace, True
    during, after = (
        not torch_has_threads and cpu_ns > _STEPS * WOKE_NS
        for cpu_ns in (awaiting.cpu_in_steps_ns, awaiting.cpu_after_steps_ns)
    )
    recording.others.unawaited = awaiting.left_running or after
    if during or after or awaiting.started_threads or not awaiting.all_idle:
        recording.others.unseen = OTHER_THREADS  # until their operators are found in the trace
