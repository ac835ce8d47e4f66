"""The control group: how the ranks talk to each other, apart from the test's own groups.

It uses the key-value store through which torchrun's ranks find each other. That reaches every host
whatever the backend, needs no default process group, and never shows in a profile.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import pytest
import torch

from pytest_opprof.model.units import name_ranks
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.torch_private.profiler import quiet_profiler_logs
from pytest_opprof.torchrun.watchdog import Watchdog

__tracebackhide__ = True

dist: Any = torch.distributed  # its stores' annotations are incomplete

_CONNECT = timedelta(seconds=60)
_SLICE = timedelta(seconds=0.5)  # Python handles no signal while the store waits
_CHUNK_BYTES = 4 << 20  # the store refuses a value of over 8 MiB


class JobLost(Exception):
    """The ranks cannot go on together. The message says why."""


class ControlGroup:
    def __init__(self, say: Callable[[str], None]) -> None:
        """`say` writes to the terminal, from any thread."""
        try:
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_CONNECT))
        except dist.DistError as error:
            raise pytest.UsageError(
                f"the other ranks did not join ({error}). Start pytest on all of them, or unset "
                "WORLD_SIZE to run alone"
            ) from None
        # The store outlives a restart of the ranks, and a script may call pytest twice.
        attempt = f"opprof/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        prefix = f"{attempt}/{store.add(f'{attempt}/runs of {self.rank}', 1)}"
        self._store = dist.PrefixStore(prefix, store)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        second = dist.PrefixStore(prefix, dist.TCPStore(*address, timeout=_CONNECT))
        self.watchdog = Watchdog(second, self.rank, self.size, say)
        self._exchanges = 0

    def exchange(self, line: bytes, patience_s: float, why_waiting: str) -> list[bytes]:
        """Every rank's line, once all have given theirs."""
        self._exchanges += 1
        store, number = self._store, self._exchanges
        with self._unless_lost():
            store.append(f"{number} lines", f"{self.rank} {line.decode()}\n")
            if store.add(f"{number} count", 1) == self.size:
                for key in ("lines", "count", "complete"):  # all have read those by now
                    store.delete_key(f"{number - 1} {key}")
                store.set(f"{number} complete", "")
            waited_s = self._wait(f"{number} complete", patience_s)
            lines = dict(line.split(b" ", 1) for line in store.get(f"{number} lines").splitlines())
            if missing := [rank for rank in range(self.size) if b"%d" % rank not in lines]:
                self.watchdog.declare_dead_or(
                    f"rank {self.rank} {why_waiting}, and waited {waited_s:.0f} s for "
                    f"{name_ranks(missing)}, which may be stuck in a collective. If it is only "
                    "slow, raise --opprof-replica-timeout"
                )
                raise JobLost(self.watchdog.lost)
        return [lines[b"%d" % rank] for rank in range(self.size)]

    def gather(self, data: bytes, patience_s: float) -> list[bytes]:
        """Every rank's data on rank 0, and nothing elsewhere. It may be large."""
        starts = range(0, len(data), _CHUNK_BYTES) if self.rank else ()
        with self._unless_lost():
            for number, start in enumerate(starts):
                chunk = data[start : start + _CHUNK_BYTES]
                self._store.set(f"chunk {number} of {self.rank}", chunk)
            counts = self.exchange(b"%d" % len(starts), patience_s, "sent its figures")
            if self.rank:
                return []
            return [data, *(self._take(rank, int(counts[rank])) for rank in range(1, self.size))]

    def ask_for_patience(self) -> None:
        """The ranks that are waiting for this one start counting again."""
        with suppress(dist.DistError):
            self._store.add("progress", 1)

    def _take(self, rank: int, chunks: int) -> bytes:
        keys = [f"chunk {number} of {rank}" for number in range(chunks)]
        data = b"".join(map(self._store.get, keys))
        for key in keys:
            self._store.delete_key(key)
        return data

    def _wait(self, key: str, patience_s: float) -> float:
        """Until the key is set or patience ends. Returns how long it waited since any progress."""
        since_s, progress = Clock.real_s(), None
        while (waited_s := Clock.real_s() - since_s) < patience_s:
            # torch logs each wait that ends in vain.
            with quiet_profiler_logs(), suppress(dist.DistStoreError):
                self._store.wait([key], _SLICE)
                break
            if self.watchdog.lost:
                raise JobLost(self.watchdog.lost)
            if progress != (progress := self._store.add("progress", 0)):
                since_s = Clock.real_s()
        return waited_s

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        if self.watchdog.lost:
            raise JobLost(self.watchdog.lost)
        try:
            yield
        except dist.DistError:
            self.watchdog.note_store_lost()
            raise JobLost(self.watchdog.lost) from None
