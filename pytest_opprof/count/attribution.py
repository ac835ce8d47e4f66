"""Gives each measured operator and generated kernel its line and module, from marked steps.

The marked step runs compiled functions eagerly, which gives each operator's line and module. A
kernel's name lists its operators, and that is enough where no other kernel has them too. The rest
needs Inductor's own record, which costs a compilation.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_opprof.count.calls import BACKWARD, compiled_calls, eager_calls, is_generated
from pytest_opprof.count.compiled import graph_calls, is_inductor_graph
from pytest_opprof.count.flops import count_flops
from pytest_opprof.count.steps import Node, nest, split_steps
from pytest_opprof.model.work import Row
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Trace
from pytest_opprof.traces.sites import GraphLines, Marked, Site

# These do no work, and are in the name of every kernel that reads or writes through them.
_VIEWS = frozenset(
    {
        *("view", "_unsafe_view", "t", "transpose", "permute", "expand", "alias", "detach"),
        *("select", "slice", "split", "split_with_sizes", "unbind", "squeeze", "unsqueeze"),
    }
)


class Traced(NamedTuple):
    """An operator of a compiled function, as the marked step ran it."""

    event: Event
    site: Site


class Fused(NamedTuple):
    call: Event
    sites: list[Site]
    complete: bool


class _Graph(NamedTuple):
    name: str
    compile_id: str | None  # None for a backward graph
    calls: list[Event]


def find_fused(
    roots: Sequence[Node], traced: Sequence[Traced], tracked: Sequence[GraphLines]
) -> Iterator[Fused]:
    """For each generated kernel of a step, and each external call that Inductor has tracked."""
    graphs = list(_graphs(roots, None))
    by_operator: dict[str, dict[Site, None]] = defaultdict(dict)
    by_line: dict[str, dict[tuple[str, Site], None]] = defaultdict(dict)
    for event, site in traced:
        by_operator[_operator(event.name)][site] = None
        by_line[site.innermost.source][_operator(event.name), site] = None
    # A kernel is also named after the external calls that it prepares for.
    forward = Counter((g.name, call.name) for g in graphs if g.compile_id for call in g.calls)
    for _, name in forward:
        by_operator.pop(_operator(name), None)
    naming = Counter(op for _, name in forward for op in by_operator if _names(name, op))
    certain = {op for op, sites in by_operator.items() if naming[op] == 1 or len(sites) == 1}
    order = {line: number for number, line in enumerate(by_line)}

    def in_order(sites: Iterable[Site]) -> list[Site]:
        return sorted(set(sites), key=lambda site: (order[site.innermost.source], site))

    for graph in graphs:
        lines = _tracked_lines(graph, tracked)
        for call in graph.calls:
            if id(call) in lines:
                found = (by_line.get(line, ()) for line in lines[id(call)])
                yield Fused(call, in_order(s for one in found for s in _on_line(call, one)), True)
            elif is_generated(call.name):
                named = {op for op in by_operator if graph.compile_id and _names(call.name, op)}
                sites = in_order(site for op in named & certain for site in by_operator[op])
                # Equal code is generated once, and each call of it has only some of those lines.
                once = forward[graph.name, call.name] == 1
                alike = once or all(len(by_operator[op]) == 1 for op in named)
                yield Fused(call, sites, bool(named) and named <= certain and alike)


def _graphs(nodes: Iterable[Node], compile_id: str | None) -> Iterator[_Graph]:
    for node in nodes:
        name = node.event.name
        if is_inductor_graph(node.event):
            yield _Graph(f"{compile_id} {name}", compile_id, graph_calls(node))
        elif name.startswith(labels.COMPILED_REGION):
            yield from _graphs(node.children, labels.compile_id(name))
        elif not name.startswith("aten::"):
            yield from _graphs(node.children, None if name.startswith(BACKWARD) else compile_id)


def _tracked_lines(graph: _Graph, tracked: Sequence[GraphLines]) -> dict[int, set[str]]:
    """By the id of the call. A backward graph has no frame's id, so its kernels must tell."""
    calls: dict[str, list[Event]] = defaultdict(list)
    for call in graph.calls:
        calls[_operator(call.name)].append(call)
    answers = []
    for compile_id, kernels in tracked:
        lines: dict[str, list[set[str]]] = defaultdict(list)
        for name, sources in kernels:
            lines[_operator(name)].append(sources)
        same_kernels = all(name in lines for name in calls if is_generated(name))
        if same_kernels and graph.compile_id in (None, compile_id):
            answer = {
                id(call): sources
                for name, group in calls.items()
                if len(lines[name]) == len(group)
                for call, sources in zip(group, lines[name], strict=True)
                if sources
            }
            answers.append(answer)
    most = max(answers, key=len, default={})
    return most if all(answer == most for answer in answers if len(answer) == len(most)) else {}


def _on_line(call: Event, found: Collection[tuple[str, Site]]) -> list[Site]:
    """One line may call several modules, as that of an nn.Sequential does."""
    own = [site for op, site in found if _names(call.name, op) or op == _operator(call.name)]
    sites = own or [site for _, site in found]
    is_known = own or len({site.module for site in sites}) == 1
    return sites if is_known else [site._replace(module="") for site in sites[:1]]


def _operator(name: str) -> str:
    """The "mm" of "aten::mm", "extern_kernels.mm" and "torch.ops.aten.mm.default"."""
    parts = name.replace("::", ".").split(".")
    return (parts[3] if parts[:2] == ["torch", "ops"] and parts[3:] else parts[-1]).rstrip("_")


def _names(kernel: str, operator: str) -> bool:
    listed = f"_{operator}_" in kernel.partition("fused")[2]
    return listed and is_generated(kernel) and operator not in _VIEWS


_Details = dict[str, Any]
_KEYS: tuple[Callable[[Event], Hashable], ...] = (
    lambda event: event.name,
    lambda event: (event.name, str(event.inputs and event.inputs.shapes)),
)
_MOST_LINES = 250  # keeps a baseline small


class Attributed(NamedTuple):
    compiled_lines: list[Row]
    lacks_kernel_lines: bool  # Inductor's own record could name more


def attribute(
    cycles: Sequence[Trace], marked: Marked, tracked: Sequence[GraphLines] = ()
) -> Attributed:
    """Sets `args` on each call whose site is certain. A guess would send someone astray."""
    for event in marked.trace.events:
        if event.name == labels.STEP and event.kind is Kind.REGION:
            event.kind = Kind.STEP
    details = list(map(_details, marked.sites))
    marked_calls = [list(eager_calls(nest(step.host))) for step in split_steps(marked.trace)]
    marked_steps = [
        [(call.event, _marked_with(call, details)) for call in calls] for calls in marked_calls
    ]
    # Where steps differ, the largest has the most lines.
    traced_calls = max(
        (_in_compiled_code(*both) for both in zip(marked_calls, marked_steps, strict=True)),
        key=len,
        default=[],
    )
    traced = [Traced(event, site) for call, site in traced_calls for event in _dispatched(call)]
    complete = True
    for trace in cycles:
        for step in split_steps(trace):
            roots = nest(step.host)
            calls = list(eager_calls(roots))
            known = min(
                marked_steps, key=lambda marked_step: abs(len(marked_step) - len(calls)), default=[]
            )
            for key in _KEYS:
                _match([call.event for call in calls], known, key)
            _follow_gradients(calls)
            if traced:
                complete &= _attribute_compiled(roots, traced, tracked)
    return Attributed(_by_line([site for _, site in traced_calls]), not complete)


def _in_compiled_code(
    calls: list[Node], known: list[tuple[Event, _Details | None]]
) -> list[tuple[Node, Site]]:
    sites = (details[labels.SITE_ARG] if details else None for _, details in known)
    return [(call, site) for call, site in zip(calls, sites, strict=True) if site and site.compiled]


def _dispatched(node: Node) -> Iterator[Event]:
    """A call and the operators that it comes down to: a graph has aten::addmm for aten::linear."""
    if any(one.event.name.startswith(labels.SITE) for one in node.walk()):
        if "::" in node.event.name and node.event.kind is Kind.OP:
            yield node.event
        for child in node.children:
            yield from _dispatched(child)


def _attribute_compiled(
    roots: list[Node], traced: list[Traced], tracked: Sequence[GraphLines]
) -> bool:
    """Whether each generated kernel now has all its lines."""
    traced = [Traced(event, site._replace(arguments=())) for event, site in traced]
    external = [node.event for node in compiled_calls(roots) if not is_generated(node.event.name)]
    known: list[tuple[Event, _Details | None]] = [(event, _details(site)) for event, site in traced]
    for key in reversed(_KEYS):  # by shapes first, since the compiler may reorder calls
        _match(external, known, key)
    complete = True
    for call, sites, is_complete in find_fused(roots, traced, tracked):
        complete &= is_complete
        if sites and is_generated(call.name):
            call.args = _fused_details(sites)
        elif sites and not call.args:
            call.args = _details(_common(sites))
    return complete


def _common(sites: list[Site]) -> Site:
    """The first, with its module only if that is everyone's."""
    same_module = len({site.module for site in sites}) == 1
    return sites[0] if same_module else sites[0]._replace(module="")


def _fused_details(sites: list[Site]) -> _Details:
    details = _details(_common(sites)._replace(fused=tuple(sites)))
    places = (" in ".join(filter(None, (site.innermost.source, site.module))) for site in sites)
    return details | {"fused from": ", ".join(dict.fromkeys(places))}


def _by_line(sites: list[Site]) -> list[Row]:
    calls = Counter(site.innermost for site in sites).most_common(_MOST_LINES)
    return [Row(call.function, count, source=call.source, code=call.code) for call, count in calls]


def _marked_with(call: Node, details: list[_Details]) -> _Details | None:
    """None for a call that did nothing, such as contiguous() on a contiguous tensor."""
    marks = [
        (count_flops(node).total, -number, details[int(mark[len(labels.SITE) :])])
        for number, node in enumerate(call.walk())
        for child in node.children
        if (mark := child.event.name).startswith(labels.SITE)
    ]
    # Of its inner operators, the main one has the arguments that matter.
    return max(marks, key=lambda mark: mark[:2])[2] if marks else None


def _details(site: Site) -> _Details:
    """The texts are shown in the timeline."""
    texts = {"source": site.source, "code": site.code, "module": site.module}
    texts["library"] = site.path[-1].source if site.in_library else ""
    return {key: text for key, text in texts.items() if text} | {labels.SITE_ARG: site}


def _place(details: _Details | None) -> object:
    return details and details[labels.SITE_ARG]._replace(arguments=())


def drop_sites(trace: Trace) -> None:
    """Leaves only the texts, once the work is counted."""
    for event in trace.events:
        if event.args:
            event.args.pop(labels.SITE_ARG, None)


def _match(
    calls: list[Event],
    known: list[tuple[Event, _Details | None]],
    key: Callable[[Event], Hashable],
) -> None:
    """The nth call of a kind is the marked step's nth, if both steps have equally many."""
    if all(call.args for call in calls):
        return
    ours, theirs = defaultdict(list), defaultdict(list)
    for call in calls:
        ours[key(call)].append(call)
    for call, found in known:
        theirs[key(call)].append(found)
    for kind, group in ours.items():
        sites = theirs[kind]
        if len(sites) > len(group) and all(_place(site) == _place(sites[0]) for site in sites):
            sites = sites[: len(group)]
        if len(sites) == len(group):
            for call, site in zip(group, sites, strict=True):
                call.args = call.args or site


def _follow_gradients(calls: list[Node]) -> None:
    """A backward node takes the site of the operator that made it, the last with its number."""
    makers: dict[int, Event] = {}
    for call in sorted(calls, key=lambda node: node.event.start_ns):
        if not call.event.name.startswith(BACKWARD):
            makers.update({node.event.sequence: call.event for node in call.walk()})
        elif call.event.sequence >= 0 and (maker := makers.get(call.event.sequence)):
            call.event.args = maker.args
