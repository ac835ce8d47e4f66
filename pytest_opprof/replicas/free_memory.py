"""How much memory a further process needs, and how much is left for it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_opprof.model.work import Work

# By version of control groups: the folder, its limit, its use, and the cache that is in its use.
_CONTROL_GROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def process_bytes(works: Iterable[Work]) -> int:
    """What another process needs for this test: as much as this one holds, and a step's peak."""
    peaks = (work.median("peak_bytes") or 0 for work in works if not work.kernels)
    return psutil.Process().memory_info().rss + max(peaks, default=0)


def available_bytes(root: Path = Path("/")) -> float:
    """The least that is left to the machine, or to any control group that holds this process."""
    left = [math.inf]
    with suppress(OSError, ValueError):
        left.append(1024 * _field(root / "proc/meminfo", "MemAvailable:"))
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for name, limit, used, cache in _CONTROL_GROUPS:
                for below in (group, *group.parents) if name == controller else ():
                    folder = root / "sys/fs/cgroup" / name / below
                    with suppress(OSError, ValueError):  # no limit is written as "max"
                        free = int((folder / limit).read_text()) - int((folder / used).read_text())
                        left.append(free + _field(folder / "memory.stat", cache))
    return min(left)


def _field(path: Path, name: str) -> int:
    found = re.search(rf"(?m)^{name} +(\d+)", path.read_text())
    return int(found[1] if found else "")
