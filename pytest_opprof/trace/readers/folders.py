"""Finds the one trace in a profiler's output folder."""

from __future__ import annotations

from pathlib import Path

from pytest_opprof.trace.readers.source import BadTrace

# Richest first: a timeline has the copies, launches and operators that a table lacks.
_PATTERNS = (
    "trace_view.json",
    "merged_swimlane*.json",
    "*.pt.trace.json",
    "msprof_[0-9]*.json",
    "kernel_details.csv",
    "op_summary*.csv",
)


def find_trace(folder: Path) -> Path:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for pattern in _PATTERNS:
        found = [path for path in files if path.match(pattern) or path.match(f"{pattern}.gz")]
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(str(path.relative_to(folder)) for path in found[:3])
            raise BadTrace(f"the folder holds {len(found)} traces ({names}); name one")
    raise BadTrace(f"the folder holds none of {', '.join(_PATTERNS)}; name the file")
