"""Notices a rank that has died, and ends this one if the job is lost and it cannot end itself.

Each rank counts its heartbeats in the store and watches the next rank's. The first reason for
giving the job up is written there too, so that all ranks give the same one.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pytest_opprof.model.units import name_ranks
from pytest_opprof.record.clock import Clock

_BEAT_S = 0.5
# Together under a minute. A live rank is silent only while it holds Python's lock, which reading
# the largest profile does for some seconds.
SILENT_S = 30.0
_WINDING_UP_S = 15.0
_INTERRUPTED = 2  # pytest's exit status


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, say: Callable[[str], None]) -> None:
        self.lost: str | None = None
        self.most_silence_s = SILENT_S
        self._store = store
        self._rank = rank
        self._size = size
        self._say = say
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opprof watchdog", daemon=True)
        self._thread.start()

    def declare_lost(self, reason: str) -> None:
        try:
            self.lost = self.lost or self._store.compare_set("lost", "", reason).decode()
        except dist.DistError:
            self.lost = self.lost or reason

    def note_store_lost(self) -> None:
        self.lost = self.lost or "torchrun has ended on the first host; see its output there"

    def declare_dead_or(self, reason: str) -> None:
        """A rank that has died is the likelier cause of a signal, or of a wait in vain."""
        if self.lost:
            return
        try:
            before = list(map(self._beats, range(self._size)))
            threading.Event().wait(3 * _BEAT_S)
            silent = [rank for rank, beats in enumerate(before) if 0 < beats == self._beats(rank)]
        except dist.DistError:
            silent = []
        died = f"{name_ranks(silent)} died or froze; see torchrun's output on that host"
        self.declare_lost(died if silent else reason)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_WINDING_UP_S)

    def _beats(self, rank: int) -> int:
        return int(self._store.add(f"beats of {rank}", 0))

    def _run(self) -> None:
        try:
            self._watch()
        except dist.DistError:
            self.note_store_lost()
        # Nothing else can interrupt a collective.
        if not self._closed.wait(_WINDING_UP_S):
            self._say(f"opprof: rank {self._rank} is stuck, and ends here: {self.lost}")
            os._exit(_INTERRUPTED)

    def _watch(self) -> None:
        watched = (self._rank + 1) % self._size
        beats, heard_s = 0, Clock.real_s()
        while not self.lost:
            self._store.add(f"beats of {self._rank}", 1)
            if self._store.check(["lost"]):
                self.lost = self._store.get("lost").decode()
            # One that has never beaten is still collecting its tests.
            elif beats != (beats := self._beats(watched)) or not beats:
                heard_s = Clock.real_s()
            elif Clock.real_s() - heard_s > self.most_silence_s:
                self.declare_lost(
                    f"rank {watched} has given no sign of life for {self.most_silence_s:g} s"
                )
            if self._closed.wait(_BEAT_S):
                return
