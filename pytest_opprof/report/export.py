"""Exports traces as files: Chrome JSON, and the folded stacks that flame graphs are made from."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path

from pytest_opprof.count.steps import nest
from pytest_opprof.model.units import printable
from pytest_opprof.report.files import write_whole
from pytest_opprof.traces.chrome import to_chrome
from pytest_opprof.traces.events import Kind, Trace


def to_folded(trace: Trace) -> str:
    """Each stack of Python calls and operators, with its own host time in microseconds."""
    own_ns: Counter[str] = Counter()
    frames = (event for event in trace.events if event.kind in (Kind.PYTHON, Kind.OP))
    pending = [(root, "") for root in nest(frames)]
    while pending:
        node, callers = pending.pop()
        stack = callers + printable(node.event.name).replace(";", ",")
        own_ns[stack] += node.event.dur_ns - sum(child.event.dur_ns for child in node.children)
        pending += [(child, f"{stack};") for child in node.children]
    return "".join(f"{stack} {ns // 1000}\n" for stack, ns in sorted(own_ns.items()) if ns >= 1000)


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
