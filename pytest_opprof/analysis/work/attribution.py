"""Carries lines and modules over from marked steps to the steps that were measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pytest_opprof.analysis.work.calls import BACKWARD, eager_calls
from pytest_opprof.analysis.work.flops import count_flops
from pytest_opprof.analysis.work.steps import split_steps
from pytest_opprof.analysis.work.tree import Node, nest
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Event, Kind, Trace
from pytest_opprof.trace.sites import Marked, Site

_Details = dict[str, Any]
_KEYS: tuple[Callable[[Event], Hashable], ...] = (
    lambda event: event.name,
    lambda event: (event.name, str(event.inputs and event.inputs.shapes)),
)


def attribute(cycles: Sequence[Trace], marked: Marked) -> None:
    """Sets `args` on each call whose site is certain. A guess would send someone astray."""
    for event in marked.trace.events:
        if event.name == labels.STEP and event.kind is Kind.REGION:
            event.kind = Kind.STEP
    details = list(map(_details, marked.sites))
    marked_steps = [
        [(call.event, _marked_with(call, details)) for call in eager_calls(nest(step.host))]
        for step in split_steps(marked.trace)
    ]
    for trace in cycles:
        for step in split_steps(trace):
            calls = list(eager_calls(nest(step.host)))
            known = min(marked_steps, key=lambda one: abs(len(one) - len(calls)), default=[])
            for key in _KEYS:
                _match([call.event for call in calls], known, key)
            _follow_gradients(calls)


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
    for call in sorted(calls, key=lambda one: one.event.start_ns):
        if not call.event.name.startswith(BACKWARD):
            makers.update({node.event.sequence: call.event for node in call.walk()})
        elif call.event.sequence >= 0 and (maker := makers.get(call.event.sequence)):
            call.event.args = maker.args
