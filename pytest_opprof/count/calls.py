"""The operators that the user's code called, as against those that torch called for it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from pytest_opprof.count.steps import Node
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind

BACKWARD = "autograd::engine::evaluate_function: "
_COMPILED = (labels.COMPILED_REGION, "CompiledFunction", labels.INDUCTOR_GRAPH)
_GENERATED = re.compile(r"(graph_\d+_)?(triton|cpp)_(?!\w*::)")
_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper")


def stable_name(name: str) -> str:
    """The name without the counters and hashes that differ between compilations."""
    if name.startswith(labels.COMPILED_REGION):
        return labels.COMPILED_REGION
    if name.startswith(labels.INDUCTOR_GRAPH):
        return "CompiledFxGraph"
    if is_generated(name):
        return re.sub(r"^graph_\d+_|_\d+(_\w{8,})?$", "", name)
    return name.removeprefix(BACKWARD)


def is_generated(name: str) -> bool:
    return _GENERATED.match(name) is not None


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


def compiled_calls(nodes: Iterable[Node], inside: bool = False) -> Iterator[Node]:
    """The outermost operators that compiled functions called on their way forward, in order."""
    for node in nodes:
        event = node.event
        if is_bookkeeping(event) or event.name.startswith(BACKWARD):
            continue
        if event.kind is not Kind.OP or is_compiled(event):
            yield from compiled_calls(node.children, inside or is_compiled(event))
        elif inside:
            yield node
