"""How many processes a measurement gets by default, and how often they go round."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from pytest_opprof.judge.evidence import DEFAULT_RUNS
from pytest_opprof.runner.worker.measured import Measured

# A CPU's processes differ enough that five miss many a slowdown of a quarter.
_AMPLE_RUNS = 9
_LAPS = 3
_SLOWEST_CHEAP_STEP_US = 250_000
_SHARE_OF_MEMORY = 0.75
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_runs(take: Measured) -> int:
    """For a comparison with a stored baseline: more processes where they help and are cheap."""
    return _AMPLE_RUNS if _worth_more(take) and _has_room_for(_AMPLE_RUNS) else DEFAULT_RUNS


def laps(take: Measured, runs: int) -> int:
    """How often the replicas may go round again. It takes time, but no memory."""
    return _LAPS if _worth_more(take) and runs > 1 else 0


def _worth_more(take: Measured) -> bool:
    helps = take.record.conditions.device == "cpu" and not take.from_file
    return helps and bool(take.figures.get("wall_us", 0) <= _SLOWEST_CHEAP_STEP_US)


def _has_room_for(processes: int) -> bool:
    """Each replica may grow as large as this process, and each xdist worker has its own."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    peak_bytes, total_bytes = _peak_bytes(), _total_bytes()
    return 0 < processes * workers * peak_bytes <= _SHARE_OF_MEMORY * total_bytes


def _peak_bytes() -> int:
    return _read_bytes("/proc/self/status", "VmHWM")


def _total_bytes() -> int:
    limits = [_read_bytes("/proc/meminfo", "MemTotal")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _read_bytes(path: str, key: str) -> int:
    """Zero where the system does not say."""
    with suppress(OSError):
        if found := re.search(rf"^{key}:\s*(\d+) kB", Path(path).read_text(errors="replace"), re.M):
            return 1024 * int(found[1])
    return 0
