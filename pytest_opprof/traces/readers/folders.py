"""Finds the traces in a profiler's output folder: just one, or one for each rank of a job."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pytest_opprof.traces.readers.chrome_rows import BadTrace, read_chunks

# Richest first: a timeline has the copies, launches and operators that a table lacks.
_PATTERNS = (
    "trace_view.json",
    "merged_swimlane*.json",
    "*.pt.trace.json",
    "msprof_[0-9]*.json",
    "kernel_details.csv",
    "op_summary*.csv",
)
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)


class RankFile(NamedTuple):
    rank: int
    path: Path
    world_size: int | None  # where the file says


class FoundTrace(NamedTuple):
    richness: int  # 0 is the richest
    path: Path
    rank: int | None
    world_size: int | None


def find_trace(folder: Path) -> Path:
    return _only(list_traces(folder), folder, "")


def find_ranks(folder: Path) -> list[RankFile]:
    """In order of rank. Empty unless this is a folder with traces of several ranks."""
    try:
        found = list_traces(folder) if folder.is_dir() else []
        by_rank: dict[int, list[FoundTrace]] = defaultdict(list)
        for found_trace in found:
            if found_trace.rank is not None:
                by_rank[found_trace.rank].append(found_trace)
        if len(by_rank) < 2:
            return []
        poorest = max(min(own).richness for own in by_rank.values())
        if stray := next((f for f in found if f.rank is None and f.richness <= poorest), None):
            raise BadTrace(
                f"{stray.path.relative_to(folder)} does not say which rank recorded it; put the "
                "rank in its name, as in rank0, or move it"
            )
        return [
            RankFile(rank, _only(own, folder, f" of rank {rank}"), min(own).world_size)
            for rank, own in sorted(by_rank.items())
        ]
    except BadTrace as error:
        raise BadTrace(f"{folder}: {error}") from None


def _only(found: list[FoundTrace], folder: Path, whose: str) -> Path:
    richest = [
        found_trace.path for found_trace in found if found_trace.richness == min(found).richness
    ]
    if len(richest) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in richest[:3])
        raise BadTrace(
            f"the folder holds {len(richest)} traces{whose} ({names}); name one, or give a "
            "folder with one trace for each rank"
        )
    return richest[0]


def list_traces(folder: Path) -> list[FoundTrace]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    known = [
        FoundTrace(richness, path, *_rank(path, folder, _opening(path)))
        for richness, pattern in enumerate(_PATTERNS)
        for path in files
        if _matches(path, pattern)
    ]
    # export_chrome_trace takes any name, so the content must tell a trace from other JSON.
    found = known or [
        FoundTrace(0, path, *_rank(path, folder, opening))
        for path in files
        if _matches(path, "*.json") and b'"traceEvents"' in (opening := _opening(path))
    ]
    if not found:
        raise BadTrace(
            f"the folder holds none of {', '.join(_PATTERNS)}, and no other trace; name the file"
        )
    return found


def _matches(path: Path, pattern: str) -> bool:
    return path.match(pattern) or path.match(f"{pattern}.gz")


def _opening(path: Path) -> bytes:
    """The file's first chunk. One that is empty or damaged might be a rank's trace."""
    try:
        with closing(read_chunks(path)) as chunks:
            opening = next(chunks, b"")
    except BadTrace:
        opening = b""
    return opening or b'"traceEvents"'


def _rank(path: Path, folder: Path, opening: bytes) -> tuple[int | None, int | None]:
    """The rank and the world size: from torch's header, torch_npu's settings file, or a name."""
    header = opening.partition(b'"traceEvents"')[0].partition(b'"distributedInfo"')[2]
    rank, world_size = (
        int(found[1]) if (found := re.search(rb'"%b"\s*:\s*(\d{1,9})\b' % key, header)) else None
        for key in (b"rank", b"world_size")
    )
    if rank is not None and world_size != 1:
        return rank, world_size
    for settings in path.parent.parent.glob("profiler_info_*.json"):
        if (number := settings.stem.removeprefix("profiler_info_")).isdecimal():
            return int(number), None
    named = _RANK_IN_NAME.findall(str(path.relative_to(folder)))
    return int(named[-1]) if named else None, None
