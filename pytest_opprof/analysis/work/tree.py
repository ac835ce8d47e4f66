"""Nests host events by time, lane by lane."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import Struct

from pytest_opprof.trace.model import Event


class Node(Struct):
    event: Event
    children: list[Node] = []

    def walk(self) -> Iterator[Node]:
        """This node and everything below it, parents first."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children))


def nest(events: Iterable[Event]) -> list[Node]:
    """The outermost events, each holding those that it encloses on its own lane."""
    roots: list[Node] = []
    stack: list[Node] = []
    for event in sorted(events, key=lambda e: (e.lane, e.start_ns, -e.dur_ns)):
        while stack and not _encloses(stack[-1].event, event):
            stack.pop()
        node = Node(event)
        (stack[-1].children if stack else roots).append(node)
        stack.append(node)
    return roots


def _encloses(outer: Event, inner: Event) -> bool:
    return outer.lane == inner.lane and inner.end_ns <= outer.end_ns > inner.start_ns
