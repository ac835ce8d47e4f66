"""Which part of a step's memory each stretch of time allocated."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from pytest_opprof.model.work import MEMORY_KINDS, MemoryKind, Rounding
from pytest_opprof.traces.events import Allocation, Event

# In CUDACachingAllocator.cpp, a block over this size is split only if over this much is left.
_LARGE_BYTES = 1 << 20


class Ledger:
    def __init__(self, blocks: Iterable[Allocation]) -> None:
        made = sorted((block.at_ns, block.size_bytes) for block in blocks if block.size_bytes > 0)
        self._times_ns = [at_ns for at_ns, _ in made]
        self._totals_bytes = [0, *accumulate(size_bytes for _, size_bytes in made)]

    def during(self, event: Event) -> int:
        return (
            self._totals_bytes[bisect_right(self._times_ns, event.end_ns)]
            - self._totals_bytes[bisect_left(self._times_ns, event.start_ns)]
        )


def still_live(allocations: Sequence[Allocation]) -> list[Allocation]:
    """The blocks that these allocations and frees leave. Empty where addresses are unknown."""
    live: dict[int, Allocation] = {}
    for block in allocations:
        if block.size_bytes > 0 and block.address:
            live[block.address] = block
        else:
            live.pop(block.address, None)
    return list(live.values())


def live_at_peak(allocations: Sequence[Allocation]) -> list[Allocation]:
    held_bytes = list(accumulate((block.size_bytes for block in allocations), initial=0))
    return still_live(allocations[: held_bytes.index(max(held_bytes))])


def rounding(blocks: Iterable[Allocation]) -> Rounding:
    sizes = [block.size_bytes for block in blocks if block.size_bytes > _LARGE_BYTES]
    return Rounding(len(sizes), sum(min(size - _LARGE_BYTES, _LARGE_BYTES) for size in sizes))


def peak_above_end_bytes(allocations: Sequence[Allocation]) -> int:
    held_bytes = list(accumulate((block.size_bytes for block in allocations), initial=0))
    return max(held_bytes) - held_bytes[-1]


def split_by_kind(total_bytes: int, seen: Mapping[MemoryKind, int]) -> dict[MemoryKind, int]:
    """Activations are what is left, so they take in what operators use inside."""
    split: dict[MemoryKind, int] = {}
    for kind in MEMORY_KINDS:
        own_bytes = 0 if kind == "activations" else seen.get(kind, 0)
        split[kind] = min(own_bytes, total_bytes - sum(split.values()))
    split["activations"] = total_bytes - sum(split.values())
    return split
