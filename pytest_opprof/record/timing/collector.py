"""Watches Python's garbage collector, which runs during timed steps as it does in any program."""

from __future__ import annotations

import gc
from typing import NamedTuple

from pytest_opprof.record.timing.clock import Clock

_OLDEST_GENERATION = 2


class Collections(NamedTuple):
    started: int = 0  # of any generation
    full_ns: int = 0  # in those that go through every object in the process


class CollectorWatch:
    def __init__(self) -> None:
        #: Whether a step is being timed. Other collections are left out.
        self.active = False
        self._seen = Collections()
        self._began_ns = 0

    def __enter__(self) -> CollectorWatch:
        gc.callbacks.append(self._note)
        return self

    def __exit__(self, *exc_info: object) -> None:
        gc.callbacks.remove(self._note)

    def take(self) -> Collections:
        """Those since the last call."""
        seen, self._seen = self._seen, Collections()
        return seen

    def _note(self, phase: str, details: dict[str, int]) -> None:
        if not self.active:
            return
        if phase == "start":
            self._began_ns = Clock.thread_ns()
            return
        is_full = details["generation"] == _OLDEST_GENERATION
        spent_ns = Clock.thread_ns() - self._began_ns if is_full else 0
        self._seen = Collections(self._seen.started + 1, self._seen.full_ns + spent_ns)
