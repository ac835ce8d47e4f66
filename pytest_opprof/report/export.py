"""Chrome traces as files."""

from __future__ import annotations

import time
from pathlib import Path

from pytest_opprof.report.files import write_whole
from pytest_opprof.report.stacks import to_folded
from pytest_opprof.trace.chrome import to_chrome
from pytest_opprof.trace.model import Kind, Trace


def export_trace(folder: Path, name: str, trace: Trace) -> None:
    """Writes `<folder>/<name>/<name>.<time>.pt.trace.json`.

    TensorBoard reads the worker and the time from the file name. HTA takes all the files in one
    folder for ranks of one job, so each measurement has its own.
    """
    own = folder / name
    own.mkdir(parents=True, exist_ok=True)
    earlier = [path for path in own.glob("*.pt.trace.json") if path.name.startswith(f"{name}.")]
    written = own / f"{name}.{time.time_ns()}.pt.trace.json"
    write_whole(written, [to_chrome(trace)])
    stacks = own / f"{name}.folded"
    if any(event.kind is Kind.PYTHON for event in trace.events):
        write_whole(stacks, [to_folded(trace).encode()])
    else:
        stacks.unlink(missing_ok=True)
    for path in earlier:
        if path != written:
            path.unlink()
