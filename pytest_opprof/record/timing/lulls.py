"""Waits for moments at which the core runs at its full speed.

A virtual core is often up to twice as slow for seconds, while a stranger uses its other half.
Each step suffers by a factor of its own, so no correction is as good as timing between the spells.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import suppress

from pytest_opprof.model.timing import CALM, level_us
from pytest_opprof.record.timing.clock import Clock
from pytest_opprof.record.timing.probes import Probes

_LEAST_PATIENCE = 1 / 8
# A larger machine's cores may differ in kind or in their distance from memory.
_MOST_CORES_TO_TRY = 4


class Lulls:
    """What one process has learnt of its machine. It lasts for the run."""

    def __init__(self, patience_s: float = 0.0) -> None:
        #: The best level of the probes, here or in the processes that asked.
        self.best_us = math.inf
        #: How long one sample may go on for want of calm rounds.
        self.patience_s = patience_s
        #: How many rounds have ended in the present lull.
        self.rounds = 0
        self._moves = 0
        self._share_of_patience = 1.0
        self._until_ns = math.inf
        self._found = True

    def begin(self) -> None:
        """Starts one sample's allowance. It shrinks while the machine offers no lull at all."""
        halved = max(self._share_of_patience / 2, _LEAST_PATIENCE)
        self._share_of_patience = 1.0 if self._found else halved
        self._until_ns, self._found = math.inf, False

    @property
    def patient(self) -> bool:
        return self.patience_s > 0 and Clock.wall_ns() < self._until_ns

    def is_calm(self, probes_us: Mapping[str, float]) -> bool:
        reading_us = level_us(probes_us)
        self.best_us = min(self.best_us, reading_us)
        return reading_us <= CALM * self.best_us

    def before(self, probes: Probes, *, wait: bool) -> dict[str, float]:
        """A reading before a round, from the next core if this one is slow.

        With `wait`, it is calm unless the allowance has run out.
        """
        if wait and self._until_ns == math.inf:
            self._until_ns = Clock.wall_ns() + self._share_of_patience * self.patience_s * 1e9
        moved = False
        while not self.is_calm(probes_us := probes.read_us()):
            self.rounds = 0
            if moved and not (wait and self.patient):
                break
            self._move()
            moved = True
        return probes_us

    def after(self, probes: Probes) -> dict[str, float]:
        """A reading after a round. The first may still show a cache flushed or a core asleep."""
        if not self.is_calm(probes_us := probes.read_us()):
            probes_us = probes.read_us()
        self.rounds = self.rounds + 1 if self.is_calm(probes_us) else 0
        self._found |= self.rounds > 0
        return probes_us

    def _move(self) -> None:
        """Moves this thread to the next core, without leaving it pinned."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        if 1 < len(allowed) <= _MOST_CORES_TO_TRY:
            self._moves += 1
            with suppress(OSError):
                try:
                    os.sched_setaffinity(0, {sorted(allowed)[self._moves % len(allowed)]})
                finally:
                    os.sched_setaffinity(0, allowed)
