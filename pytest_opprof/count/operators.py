"""Tables of a step's operators, kernels and regions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.count.calls import (
    BACKWARD,
    is_bookkeeping,
    is_compiled,
    is_generated,
    stable_name,
)
from pytest_opprof.count.collectives import is_collective_mark
from pytest_opprof.count.compiled import is_inductor_graph, is_kernel_call
from pytest_opprof.count.flops import count_flops
from pytest_opprof.count.memory import Ledger, live_at_peak, still_live
from pytest_opprof.count.rows import group
from pytest_opprof.count.steps import Node, Step, nest, sync_finder
from pytest_opprof.model.work import Frame, FusedLine, Row
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind
from pytest_opprof.traces.intervals import length_ns, union
from pytest_opprof.traces.sites import Site


class Tables(Struct):
    ops: list[Row]
    kernels: list[Row]
    regions: list[Row]
    calls: int  # of operators, by the user's code
    flops: int
    uncounted: set[str]


def tabulate(step: Step, *, on_device: bool) -> Tables:
    roots = nest(step.host)
    several_threads = len({root.event.lane for root in roots}) > 1
    costs = _Costs(step, on_device)
    calls = [row for root in roots for row in _user_calls(root, costs)]
    flops = [count_flops(root) for root in roots]
    regions = [
        costs.row(_with_other_threads(node, roots) if several_threads else node)
        for root in roots
        for node in root.walk()
        if node.event.kind is Kind.REGION and not is_compiled(node.event)
        if not is_collective_mark(node.event)
    ]
    tasks = [*step.device, *step.collectives]
    kernels = [Row(stable_name(event.name), 1, event.dur_ns / 1000) for event in tasks]
    return Tables(
        ops=group(calls),
        kernels=group(kernels),
        regions=group(regions),
        calls=sum(row.compiled != "generated" for row in calls),
        flops=sum(flop.total for flop in flops),
        uncounted={name for flop in flops for name in flop.uncounted},
    )


def _with_other_threads(region: Node, roots: list[Node]) -> Node:
    """On a device, backward runs on a thread of its own."""
    own = region.event
    beside = [
        root
        for root in roots
        if root.event.lane != own.lane
        and own.start_ns <= root.event.start_ns
        and root.event.end_ns <= own.end_ns
    ]
    return Node(own, region.children + beside)


def _user_calls(node: Node, costs: _Costs) -> Iterator[Row]:
    """The outermost operators. Regions and compiled code are looked into, not counted whole."""
    event = node.event
    if is_bookkeeping(event):
        return
    if event.kind is Kind.OP and not is_compiled(event):
        # Recording gave it that range, also on an older torch that has none for its graph.
        wrapped = event.name.startswith(labels.CPU_KERNEL) and is_generated(event.name)
        yield replace(costs.row(node), compiled="generated") if wrapped else costs.row(node)
        return
    rows_of = _graph_calls if is_inductor_graph(event) else _user_calls
    inner = [row for child in node.children for row in rows_of(child, costs)]
    yield from inner
    if event.name.startswith((labels.COMPILED_REGION, BACKWARD)):
        # What is left is the generated code's own.
        whole = costs.row(node)
        own: dict[str, Any] = {
            field: max(0, getattr(whole, field) - sum(getattr(row, field) for row in inner))
            for field in ("time_us", "allocated_bytes", "peak_bytes", "kept_bytes")
        }
        yield Row(whole.name, 1, **own)


def _graph_calls(node: Node, costs: _Costs) -> Iterator[Row]:
    if not is_kernel_call(node.event):
        yield from _user_calls(node, costs)
    elif is_generated(node.event.name):
        yield replace(costs.row(node), compiled="generated")
    else:
        yield replace(costs.row(node), compiled="external")


class _Costs:
    def __init__(self, step: Step, on_device: bool) -> None:
        self._on_device = on_device
        self._is_sync = sync_finder(step)
        self._started: dict[int, list[Event]] = defaultdict(list)
        for event in step.device:
            if event.correlation:
                self._started[event.correlation].append(event)
        self._allocated = Ledger(step.allocations)
        self._at_peak = Ledger(live_at_peak(step.allocations))
        self._kept = Ledger(still_live(step.allocations))

    def row(self, node: Node) -> Row:
        event, inner = node.event, [one.event for one in node.walk()]
        time_ns = event.dur_ns
        if self._on_device:
            started = (e for event in inner for e in self._started.get(event.correlation, ()))
            time_ns = length_ns(union(started))
        shape, dtype = _first_tensor(node)
        site = (event.args or {}).get(labels.SITE_ARG) or Site("", "", "")
        flops, allocated_bytes = count_flops(node).total, self._allocated.during(event)
        # Others have indices and sizes, which say nothing; a backward node has its maker's.
        telling = (pair for pair in site.arguments if flops or pair[0].endswith("layout"))
        return Row(
            stable_name(event.name),
            1,
            time_ns / 1000,
            flops=flops,
            allocated_bytes=allocated_bytes,
            peak_bytes=self._at_peak.during(event),
            kept_bytes=self._kept.during(event),
            syncs=sum(map(self._is_sync, inner)),
            # torch numbers an operator only in grad mode.
            grad=event.sequence >= 0 and not event.name.startswith(BACKWARD),
            shape=shape,
            dtype=dtype,
            module=site.module,
            source=site.source,
            code=site.code,
            library=Frame(*site.path[-1]) if site.in_library else None,
            path=tuple(Frame(*call[:2]) for call in site.path),
            arguments={}
            if event.name.startswith(BACKWARD) or not allocated_bytes + flops
            else dict(telling),
            fused=tuple(
                dict.fromkeys(FusedLine(one.innermost.source, one.module) for one in site.fused)
            ),
        )


def _first_tensor(node: Node) -> tuple[str, str]:
    if node.event.name.startswith(BACKWARD) and node.children:
        node = node.children[0]
    if inputs := node.event.inputs:
        # These take a bias first, whose shape says little.
        skip = node.event.name in ("aten::addmm", "aten::baddbmm", "aten::addmv")
        for shape, dtype in zip(inputs.shapes[skip:], inputs.dtypes[skip:], strict=False):
            if dtype == "TensorList" and shape:
                return str(shape[0]), ""
            if dtype and not dtype.startswith(("Scalar", "TensorList", "GenericList")):
                return str(shape), dtype.removeprefix("c10::").lower()
    return "", ""
