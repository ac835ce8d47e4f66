"""All the memory that a step needs, and steps whose tensors hold no data."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from pytest_opprof.model.work import MemoryKind
from pytest_opprof.record.recording import UsedMemory
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.dynamo import eager_for_now
from pytest_opprof.record.torch_private.storages import Block, StorageWatch

__tracebackhide__ = True

_CURVE_POINTS = 48  # one short line in a baseline, and enough to show each phase of a step


class WatchedStepper(Stepper):
    """Takes another's steps under a watch."""

    def __init__(self, stepper: Stepper, watch: StorageWatch) -> None:
        super().__init__()
        self._stepper = stepper
        self._watch = watch

    def prepare(self) -> None:
        self._stepper.prepare()
        self._watch.mark()  # what was freed between the steps

    def run(self, count: int = 1) -> Steps[None]:
        with eager_for_now(), self._watch.watching():
            yield from self._stepper.run(count)


def read_memory(watch: StorageWatch, device: str | None, since: int = 0) -> UsedMemory:
    """Of the watch's changes from `since` on. Without a device, every block counts."""

    def counts(block: Block) -> bool:
        return device is None or block.device == device

    older = [(block, block.first_bytes) for block in watch.older if counts(block)]
    earlier, changes = (
        [change for change in part if counts(change[0])]
        for part in (watch.changes[:since], watch.changes[since:])
    )
    start_bytes = sum(size_bytes for _, size_bytes in older + earlier)
    levels = list(accumulate((size_bytes for _, size_bytes in changes), initial=start_bytes))
    peak_bytes = max(levels)
    by_kind: Counter[MemoryKind] = Counter()
    for block, size_bytes in older + earlier + changes[: levels.index(peak_bytes)]:
        by_kind[block.kind] += size_bytes
    points = min(len(levels), _CURVE_POINTS)
    parts = (
        levels[n * len(levels) // points : (n + 1) * len(levels) // points] for n in range(points)
    )
    curve = [round(100 * max(part) / (peak_bytes or 1)) for part in parts]
    return UsedMemory(peak_bytes, levels[-1], dict(by_kind), curve)
