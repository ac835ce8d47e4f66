"""Finds memory that steps leave on Python's heap, which holds NumPy's arrays too."""

from __future__ import annotations

import threading
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pytest_opprof.record.clock import WOKE_NS, Clock
from pytest_opprof.record.explain.user_code import Owner, UserCode
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.tracers import stopping_in_forks
from pytest_opprof.traces.sites import Place

__tracebackhide__ = True

_SUSPICIOUS_BYTES = 16 << 10  # per step: a quarter of what fails a test
_FRAMES = 25  # to get from a library's allocation back to the user's line
_MOST_PLACES = 3
# Tracing makes a Python loop over numbers 40 times as slow. Such a step gets only a short look.
_AFFORDABLE_SLOWDOWN, _AFFORDABLE_US, _FEWEST_READINGS = 10, 100_000, 3
_NATIVE_THREADS_S = 0.01  # a scheduler's time slice, in which they can take Python's lock


class HeapWatch:
    """A quick look, which cannot tell a leak from a buffer that is filling."""

    def __init__(self, collect: Callable[[], object]) -> None:
        #: The steps after which it stopped looking, if that was early.
        self.ended_after = 0
        self._collect = collect
        self._held_bytes: list[int] = []
        self._ours = not tracemalloc.is_tracing()
        self._threads_ns = Clock.other_threads_ns()

    @property
    def grew(self) -> bool | None:
        """None if it could not look."""
        if len(held := self._held_bytes) < 2:
            return None
        return held[-1] - held[0] > _SUSPICIOUS_BYTES * (len(held) - 1)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        if self._ours:
            tracemalloc.start()
        try:
            with stopping_in_forks(tracemalloc.stop):
                yield
        finally:
            self._stop()

    def reader(self, steps: int, step_us: float) -> Callable[[], None]:
        """To call before each of that many steps, after a collection. One takes `step_us`."""
        numbers, began_ns = iter(range(1, steps + 1)), Clock.wall_ns()

        def read() -> None:
            # The first step frees what is older than the tracing, which does not show.
            if (number := next(numbers)) > 1:
                self._read()
            spent_us = (Clock.wall_ns() - began_ns) / 1000
            costly = spent_us > max(_AFFORDABLE_US, _AFFORDABLE_SLOWDOWN * number * step_us)
            if costly and len(self._held_bytes) == _FEWEST_READINGS and tracemalloc.is_tracing():
                self.ended_after = number - 1
                self._stop()
            if number == steps:  # reading a profile is slow while memory is traced
                self._stop()

        return read

    def watch_two_steps(self, stepper: Stepper) -> Steps[None]:
        for _ in range(2):
            yield from stepper.step()
            self._collect()
            self._read()

    def _read(self) -> None:
        if self._ours and tracemalloc.is_tracing():
            self._held_bytes.append(tracemalloc.get_traced_memory()[0])

    def _stop(self) -> None:
        if self._ours and tracemalloc.is_tracing():
            _stop_tracing(self._threads_ns)


def measure_leak(
    stepper: Stepper, steps: int, collect: Callable[[], object], code: UserCode
) -> Steps[tuple[int, list[tuple[Place, int]]]]:
    """Bytes per step, and by line, over that many steps after as many have filled any buffer."""
    half = steps // 2
    held: list[Counter[Place]] = []
    threads_ns = Clock.other_threads_ns()
    tracemalloc.start(_FRAMES)
    try:
        with stopping_in_forks(tracemalloc.stop):
            for count in (steps, half, half):
                for _ in range(count):
                    yield from stepper.step()
                    collect()
                held.append(_held_by_line(code))
    finally:
        _stop_tracing(threads_ns)
    # The lesser half, since a table that doubles once is no leak.
    growth = min(held[1] - held[0], held[2] - held[1], key=Counter.total)
    net_bytes = min(held[1].total() - held[0].total(), held[2].total() - held[1].total())
    if net_bytes < _SUSPICIOUS_BYTES * half:
        return 0, []
    places = [(place, _rounded(size / half)) for place, size in growth.most_common(_MOST_PLACES)]
    return _rounded(net_bytes / half), [place for place in places if place[1] >= _SUSPICIOUS_BYTES]


def _stop_tracing(threads_before_ns: int) -> None:
    """Python crashes if a native thread, such as gloo's, is waiting inside tracemalloc's hook."""
    if Clock.other_threads_ns() - threads_before_ns > WOKE_NS:
        threading.Event().wait(_NATIVE_THREADS_S)
    tracemalloc.stop()


def _held_by_line(code: UserCode) -> Counter[Place]:
    held: Counter[Place] = Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        lines: dict[Owner, tracemalloc.Frame] = {}
        for frame in reversed(statistic.traceback):
            if (owner := code.owner(frame.filename)) is Owner.HARNESS:
                break
            lines.setdefault(owner, frame)
        # What this file allocates through the standard library is our own bookkeeping.
        if frame.filename != __file__ and (
            line := lines.get(Owner.USER) or next(iter(lines.values()), None)
        ):
            held[code.place(line.filename, line.lineno)] += statistic.size
    return held


def _rounded(size_bytes: float) -> int:
    """To two digits, so that a few stray objects do not rewrite a baseline."""
    return int(float(f"{size_bytes:.2g}"))
