"""Carries lines and modules over from marked steps to the steps that were measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from pytest_opprof.analysis.work.calls import BACKWARD, eager_calls
from pytest_opprof.analysis.work.steps import split_steps
from pytest_opprof.analysis.work.tree import Node, nest
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Event, Kind, Trace
from pytest_opprof.trace.sites import Marked

_Details = dict[str, str]
_KEYS: tuple[Callable[[Event], Hashable], ...] = (
    lambda event: event.name,
    lambda event: (event.name, str(event.inputs and event.inputs.shapes)),
)


def attribute(cycles: Sequence[Trace], marked: Marked) -> None:
    """Sets `args` on each call whose site is certain. A guess would send someone astray."""
    for event in marked.trace.events:
        if event.name == labels.STEP and event.kind is Kind.REGION:
            event.kind = Kind.STEP
    details = [{key: text for key, text in site._asdict().items() if text} for site in marked.sites]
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
    marks = (node.event.name for node in call.walk() if node.event.name.startswith(labels.SITE))
    return next((details[int(name.removeprefix(labels.SITE))] for name in marks), None)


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
        if len(sites) > len(group) and all(site is sites[0] for site in sites):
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
