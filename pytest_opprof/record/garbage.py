"""Frees what finished tests have left in reference cycles, such as their fixtures.

Measuring moves every object to Python's oldest generation, which a process that has imported
torch almost never collects by itself.
"""

from __future__ import annotations

import gc
import mmap
from pathlib import Path

# A full collection takes a tenth of a second, which is too long to spend on every small test.
_WORTH_COLLECTING_BYTES = 32 << 20
# Freed memory stays resident and is used again first, so growth alone would come ever later.
_MOST_TESTS_BETWEEN = 50


class GarbageCollector:
    def __init__(self) -> None:
        self._after_last_bytes = resident_bytes() or 0
        self._tests = 0

    def collect_if_grown(self) -> None:
        self._tests += 1
        now_bytes = resident_bytes()
        grown = now_bytes is None or now_bytes - self._after_last_bytes > _WORTH_COLLECTING_BYTES
        if (grown or self._tests % _MOST_TESTS_BETWEEN == 0) and gc.isenabled():
            gc.collect()
            self._after_last_bytes = resident_bytes() or 0


def resident_bytes() -> int | None:
    """This process's memory. Only Linux says."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
