"""Tables of a step's operators, kernels and regions."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.analysis.flops import count_flops
from pytest_opprof.analysis.intervals import length_ns, union
from pytest_opprof.analysis.steps import Step
from pytest_opprof.analysis.tree import Node, nest
from pytest_opprof.analysis.work import Row
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Event, Kind

_BACKWARD = "autograd::engine::evaluate_function: "
_COMPILED = (labels.COMPILED_REGION, "CompiledFunction", "## Call CompiledFxGraph")
_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper")
_MOST_ROWS = 200


def stable_name(name: str) -> str:
    """The name without the counters and hashes that differ between compilations."""
    if name.startswith(labels.COMPILED_REGION):
        return labels.COMPILED_REGION
    if name.startswith("## Call CompiledFxGraph"):
        return "CompiledFxGraph"
    if re.match(r"(graph_\d+_)?(triton|cpp)_", name):
        return re.sub(r"^graph_\d+_|_\d+(_\w{8,})?$", "", name)
    return name.removeprefix(_BACKWARD)


class Tables(Struct):
    ops: list[Row]
    kernels: list[Row]
    regions: list[Row]
    calls: int  # of operators, by the user's code
    flops: int
    uncounted: set[str]


def tabulate(step: Step, *, on_device: bool) -> Tables:
    roots = nest(step.host)
    costs = _Costs(step, on_device)
    calls = [row for root in roots for row in _user_calls(root, costs)]
    flops = [count_flops(root) for root in roots]
    regions = [
        costs.row(node)
        for root in roots
        for node in root.walk()
        if node.event.kind is Kind.REGION and not node.event.name.startswith(_COMPILED)
    ]
    kernels = [Row(stable_name(event.name), 1, event.dur_ns / 1000) for event in step.device]
    return Tables(
        ops=_group(calls),
        kernels=_group(kernels),
        regions=_group(regions),
        calls=len(calls),
        flops=sum(one.total for one in flops),
        uncounted={name for one in flops for name in one.uncounted},
    )


def _user_calls(node: Node, costs: _Costs) -> Iterator[Row]:
    """The outermost operators. Regions and compiled code are looked into, not counted whole."""
    event = node.event
    if event.kind is Kind.LAUNCH or event.name.startswith(_BOOKKEEPING):
        return
    compiled = event.name.removeprefix(_BACKWARD).startswith(_COMPILED)
    if event.kind is Kind.OP and not compiled:
        yield costs.row(node)
        return
    inner = [row for child in node.children for row in _user_calls(child, costs)]
    yield from inner
    if event.name.startswith((labels.COMPILED_REGION, _BACKWARD)):
        # What is left is the generated code's own.
        whole = costs.row(node)
        yield Row(
            whole.name,
            1,
            max(0.0, whole.time_us - sum(row.time_us for row in inner)),
            allocated_bytes=whole.allocated_bytes - sum(row.allocated_bytes for row in inner),
        )


class _Costs:
    def __init__(self, step: Step, on_device: bool) -> None:
        self._on_device = on_device
        self._started: dict[int, list[Event]] = defaultdict(list)
        for event in step.device:
            self._started[event.correlation].append(event)
        made = [one for one in step.allocations if one.size_bytes > 0]
        self._times_ns = [one.at_ns for one in made]
        self._totals_bytes = [0, *accumulate(one.size_bytes for one in made)]

    def row(self, node: Node) -> Row:
        event = node.event
        time_ns = event.dur_ns
        if self._on_device:
            launches = (inner.event.correlation for inner in node.walk())
            time_ns = length_ns(union(e for key in launches for e in self._started.get(key, ())))
        allocated_bytes = (
            self._totals_bytes[bisect_right(self._times_ns, event.end_ns)]
            - self._totals_bytes[bisect_left(self._times_ns, event.start_ns)]
        )
        shape, dtype = _first_tensor(node)
        flops = count_flops(node).total
        return Row(stable_name(event.name), 1, time_ns / 1000, flops, allocated_bytes, shape, dtype)


def _first_tensor(node: Node) -> tuple[str, str]:
    if node.event.name.startswith(_BACKWARD) and node.children:
        node = node.children[0]
    if inputs := node.event.inputs:
        for shape, dtype in zip(inputs.shapes, inputs.dtypes, strict=False):
            if dtype == "TensorList" and shape:
                return str(shape[0]), ""
            if dtype and not dtype.startswith(("Scalar", "TensorList", "GenericList")):
                return str(shape), dtype.removeprefix("c10::").lower()
    return "", ""


def _key(row: Row) -> tuple[str, ...]:
    return row.name, row.dtype, row.module, row.source


def _group(calls: Iterable[Row]) -> list[Row]:
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for call in calls:
        groups[_key(call)].append(call)
    return [_total(rows) for rows in groups.values()]


def _total(rows: list[Row]) -> Row:
    return replace(
        max(rows, key=lambda row: (row.flops, row.allocated_bytes)),
        calls=sum(row.calls for row in rows),
        time_us=sum(row.time_us for row in rows),
        flops=sum(row.flops for row in rows),
        allocated_bytes=sum(row.allocated_bytes for row in rows),
    )


def per_step(tables: list[list[Row]]) -> list[Row]:
    """One table from those of several steps, longest first: mean counts, median times."""
    steps = len(tables)
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for table in tables:
        for row in table:
            groups[_key(row)].append(row)
    merged = []
    for rows in groups.values():
        total = _total(rows)
        time_us = median(row.time_us for row in rows) * len(rows) / steps
        merged.append(
            replace(
                total,
                calls=round(total.calls / steps, 2),
                time_us=round(time_us, 1),
                flops=total.flops // steps,
                allocated_bytes=total.allocated_bytes // steps,
            )
        )
    merged.sort(key=lambda row: -row.time_us)
    if len(merged) > _MOST_ROWS:  # keeps a baseline small
        rest = _total(merged[_MOST_ROWS:])
        merged[_MOST_ROWS:] = [
            Row("(others)", rest.calls, round(rest.time_us, 1), rest.flops, rest.allocated_bytes)
        ]
    return merged
