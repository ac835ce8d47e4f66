"""Frees what is left in reference cycles: by finished tests, and by steps that are being timed.

Measuring moves every object to Python's oldest generation, which a process that has imported
torch almost never collects by itself.
"""

from __future__ import annotations

import gc
from collections.abc import Callable

import psutil

# A full collection takes a tenth of a second, which is too long to spend on every small test.
_WORTH_COLLECTING_BYTES = 32 << 20
# Freed memory stays resident and is used again first, so growth alone would come ever later.
_MOST_TESTS_BETWEEN = 50
_MOST_GARBAGE_BYTES = 256 << 20  # well above what glibc keeps of freed memory


class GarbageCollector:
    def __init__(self) -> None:
        self._after_last_bytes = resident_bytes()
        self._tests = 0

    def collect_if_grown(self) -> None:
        self._tests += 1
        grown = resident_bytes() - self._after_last_bytes > _WORTH_COLLECTING_BYTES
        if (grown or self._tests % _MOST_TESTS_BETWEEN == 0) and gc.isenabled():
            gc.collect()
            self._after_last_bytes = resident_bytes()


class GarbageLimit:
    """Python collects by the number of objects, so large tensors in cycles could fill memory."""

    def __init__(self, held_bytes: Callable[[], int]) -> None:
        self._held_bytes = held_bytes
        self._after_last_bytes = held_bytes()

    def collect_if_exceeded(self) -> None:
        if self._held_bytes() - self._after_last_bytes > _MOST_GARBAGE_BYTES and gc.isenabled():
            gc.collect()
            self._after_last_bytes = self._held_bytes()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
