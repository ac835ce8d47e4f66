"""Folded stacks, which flamegraph.pl and speedscope read."""

from __future__ import annotations

from collections import Counter

from pytest_opprof.analysis.work.tree import nest
from pytest_opprof.model.units import printable
from pytest_opprof.trace.model import Kind, Trace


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
