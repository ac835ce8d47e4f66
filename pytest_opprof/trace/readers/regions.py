"""Tells users' labels from operators, in files that give both one category."""

from __future__ import annotations

import re

from pytest_opprof.trace.model import Kind, Trace

_OPERATOR = re.compile(r"^(?!opprof::).*::|Backward|^(triton|cpp)_|^Compiled|^Torch")


def find_regions(trace: Trace) -> None:
    """A label is what neither looks like an operator nor lies inside one."""
    operators = [event for event in trace.events if event.kind is Kind.OP]
    doubtful = {name for name in {one.name for one in operators} if not _OPERATOR.search(name)}
    if not doubtful:
        return
    busy_until_ns: dict[int, int] = {}
    for event in sorted(operators, key=lambda one: (one.start_ns, -one.dur_ns)):
        until_ns = busy_until_ns.get(event.lane, event.start_ns)
        if event.name not in doubtful:
            busy_until_ns[event.lane] = max(until_ns, event.end_ns)
        elif event.start_ns >= until_ns:
            event.kind, event.inputs = Kind.REGION, None
