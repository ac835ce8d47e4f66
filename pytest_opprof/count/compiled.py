"""Counts what the compiler made of a step, from the ranges that recording has marked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from pytest_opprof.count.calls import is_bookkeeping, is_generated
from pytest_opprof.count.memory import Ledger
from pytest_opprof.count.steps import Node, Step, nest
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, describe_dtype

# Inductor's wrapper makes and views its buffers through these, on some devices.
_NO_KERNEL = re.compile(r"aten::(empty\w*|as_strided|set_)$|inductor::")


def is_inductor_graph(event: Event) -> bool:
    return labels.COMPILER_ARG in (event.args or ())


def is_kernel_call(event: Event) -> bool:
    """Of an event directly inside one of Inductor's graphs."""
    return event.kind is Kind.OP and not (is_bookkeeping(event) or _NO_KERNEL.match(event.name))


def count_compiled(steps: Sequence[Step]) -> dict[str, list[int]]:
    """Each step's counts. One that does not apply, or is not known, is left out."""
    series = {}
    frames = [
        {event.name: event.args or {} for event in step.host if _is_region(event)}.values()
        for step in steps
    ]
    known = [labels.NODES_ARG in frame for step in frames for frame in step]
    if known and all(known):
        series = {
            "graphs": [sum(frame[labels.NODES_ARG] > 0 for frame in step) for step in frames],
            "graph_nodes": [sum(frame[labels.NODES_ARG] for frame in step) for step in frames],
            "guards": [sum(frame[labels.GUARDS_ARG] for frame in step) for step in frames],
        }
    # A CUDA graph's replay and a C++ wrapper show no calls at all.
    if any(kernels := [len(list(_kernel_calls(step))) for step in steps]):
        series["compiled_kernels"] = kernels
    return series


def compiled_bytes(step: Step) -> int:
    """The size of the tensors that compiled kernels take and return."""
    calls = list(_kernel_calls(step))
    allocated = Ledger(step.allocations if calls else [])
    # A generated kernel is handed its results' memory, and an operator may allocate its own.
    return sum(
        _input_bytes(call) + (0 if is_generated(call.name) else allocated.during(call))
        for call in calls
    )


def graph_calls(node: Node) -> list[Event]:
    return [child.event for child in node.children if is_kernel_call(child.event)]


def _is_region(event: Event) -> bool:
    return event.name.startswith(labels.COMPILED_REGION)


def _kernel_calls(step: Step) -> Iterator[Event]:
    if any(map(is_inductor_graph, step.host)):
        for root in nest(step.host):
            for node in root.walk():
                if is_inductor_graph(node.event):
                    yield from graph_calls(node)


def _input_bytes(event: Event) -> int:
    pairs = zip(event.inputs.shapes, event.inputs.dtypes, strict=False) if event.inputs else ()
    return sum(
        math.prod(shape) * describe_dtype(dtype)[1]
        for shape, dtype in pairs
        if shape and dtype != "TensorList"
    )
