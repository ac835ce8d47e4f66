"""Waits for moments at which the core runs at its full speed.

A virtual core is often up to twice as slow for seconds, while a stranger uses its other half.
Each step suffers by a factor of its own, so no correction is as good as timing between the spells.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from statistics import geometric_mean

from pytest_opprof.record.clock import Clock
from pytest_opprof.record.probes import Probes

_CALM = 1.35  # times the best reading; the clock alone moves it by up to a quarter
_LEAST_PATIENCE = 1 / 8
# A larger machine's cores may differ in kind or in their distance from memory.
_MOST_CORES_TO_TRY = 4


class Lulls:
    """What one process has learnt of its machine. It lasts for the run."""

    def __init__(self, patience_s: float) -> None:
        #: The best geometric mean of the probes, here or in the processes that asked.
        self.best_us = math.inf
        self._patience_s = patience_s
        self._patience = 1.0
        self._left_ns = 0.0
        self._found = True

    def begin(self) -> None:
        """Starts one sample's allowance. It shrinks while the machine offers no lull at all."""
        self._patience = 1.0 if self._found else max(self._patience / 2, _LEAST_PATIENCE)
        self._left_ns, self._found = self._patience * self._patience_s * 1e9, False

    @property
    def patient(self) -> bool:
        return self._left_ns > 0

    def is_calm(self, probes_us: Mapping[str, float]) -> bool:
        reading_us = geometric_mean(probes_us.values())
        self.best_us = min(self.best_us, reading_us)
        return reading_us <= _CALM * self.best_us

    def check(self, probes: Probes) -> dict[str, float]:
        """A reading after a step. The first may still show a cache flushed or a core asleep."""
        probes_us = probes.read_us()
        return probes_us if self.is_calm(probes_us) else probes.read_us()

    def wait(self, probes: Probes) -> dict[str, float]:
        """Returns the last reading, which is calm unless the allowance has run out."""
        began_ns = Clock.wall_ns()
        moves = _moves()
        while not (calm := self.is_calm(probes_us := probes.read_us())):
            if Clock.wall_ns() - began_ns >= self._left_ns:
                break
            next(moves)
        self._found |= calm
        self._left_ns -= Clock.wall_ns() - began_ns
        return probes_us


def _moves() -> Iterator[None]:
    """Moves this thread from core to core, without leaving it pinned."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if not 1 < len(allowed) <= _MOST_CORES_TO_TRY:
        yield from itertools.repeat(None)
    for core in itertools.cycle(allowed):
        with suppress(OSError):
            try:
                os.sched_setaffinity(0, {core})
            finally:
                os.sched_setaffinity(0, allowed)
        yield
