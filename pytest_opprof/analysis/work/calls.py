"""The operators that the user's code called, as against those that torch called for it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from pytest_opprof.analysis.work.tree import Node
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Event, Kind

BACKWARD = "autograd::engine::evaluate_function: "
_COMPILED = (labels.COMPILED_REGION, "CompiledFunction", "## Call CompiledFxGraph")
_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper")


def stable_name(name: str) -> str:
    """The name without the counters and hashes that differ between compilations."""
    if name.startswith(labels.COMPILED_REGION):
        return labels.COMPILED_REGION
    if name.startswith("## Call CompiledFxGraph"):
        return "CompiledFxGraph"
    if re.match(r"(graph_\d+_)?(triton|cpp)_", name):
        return re.sub(r"^graph_\d+_|_\d+(_\w{8,})?$", "", name)
    return name.removeprefix(BACKWARD)


def is_compiled(event: Event) -> bool:
    return event.name.removeprefix(BACKWARD).startswith(_COMPILED)


def is_bookkeeping(event: Event) -> bool:
    return event.kind is Kind.LAUNCH or event.name.startswith(_BOOKKEEPING)


def eager_calls(nodes: Iterable[Node]) -> Iterator[Node]:
    """The outermost operators, in order. Regions are looked into, and compiled code is not."""
    for node in nodes:
        if is_bookkeeping(node.event) or is_compiled(node.event):
            continue
        if node.event.kind is Kind.OP:
            yield node
        else:
            yield from eager_calls(node.children)
