"""Picks a test's own trace from a folder to which every run adds one, as PyPTO's does."""

from __future__ import annotations

import os
import re
from pathlib import Path

import psutil

from pytest_opprof.traces.readers.chrome_rows import BadTrace
from pytest_opprof.traces.readers.folders import list_traces

# PyPTO names a run's folder after the date, the time, its microseconds and the process.
_RUN_FOLDER = re.compile(r"output_\d{8}_\d{6}_\d+_(\d{1,7})(?:_|$)")


def find_just_written(path: Path, began_s: float) -> tuple[Path, list[str]]:
    """The newest trace since its test began, with notes. Without one, `path` itself."""
    try:
        fresh = [
            found
            for found in (list_traces(path) if path.is_dir() else [])
            if found.path.stat().st_mtime >= began_s and not _is_anothers(found.path)
        ]
        # One rank's trace must not pass for the whole job's.
        if not fresh or len({found.rank for found in fresh}) > 1:
            return path, []
        richest = [found.path for found in fresh if found.richness == min(fresh).richness]
        newest = max(richest, key=lambda file: (file.stat().st_mtime_ns, file))
    except (BadTrace, OSError):
        return path, []  # reading it says what is wrong
    note = "this run wrote several traces into the folder, and the newest is measured"
    return newest, [note] if richest[1:] else []


def _is_anothers(file: Path) -> bool:
    """Workers and replicas share the folder. A child that the test ran has ended by now."""
    pids = (int(found[1]) for part in file.parts if (found := _RUN_FOLDER.match(part)))
    return any(pid != os.getpid() and psutil.pid_exists(pid) for pid in pids)
