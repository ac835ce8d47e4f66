"""Counts a step's collectives, by kind, group size, line and module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_opprof.count.rows import group, per_step
from pytest_opprof.count.steps import Node, Step, nest
from pytest_opprof.model.units import plural
from pytest_opprof.model.work import Count, Frame, Row
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event
from pytest_opprof.traces.labels import PREFIX, CollectiveMark
from pytest_opprof.traces.sites import Site

#: Where there is a process group, so that a first collective has something to differ from.
NO_COLLECTIVES = {"collectives": Count(0, 0, 0), "collective_bytes": Count(0, 0, 0)}


def is_collective_mark(event: Event) -> bool:
    return event.name.startswith(PREFIX)


def count_collectives(steps: Sequence[Step]) -> dict[str, list[int]]:
    """Each step's counts, or nothing if no step has a collective."""
    marks = [
        [CollectiveMark.from_label(event.name) for event in filter(is_collective_mark, step.host)]
        for step in steps
    ]
    if not any(marks):
        return {}
    return {
        "collectives": list(map(len, marks)),
        "collective_bytes": [
            sum(collective_mark.size_bytes for collective_mark in step) for step in marks
        ],
    }


def tabulate_collectives(steps: Sequence[Step]) -> list[Row]:
    if not any(is_collective_mark(event) for step in steps for event in step.host):
        return []
    tables = [
        group(row for root in nest(step.host) for row in _rows(root, Site("", "", "")))
        for step in steps
    ]
    # A call only starts a collective, so its time says nothing.
    return [replace(row, time_us=0.0, noise_us=0.0) for row in per_step(tables)]


def _rows(node: Node, site: Site) -> Iterator[Row]:
    """A collective has the site of the operator that it is part of."""
    site = (node.event.args or {}).get(labels.SITE_ARG, site)
    if is_collective_mark(node.event):
        mark = CollectiveMark.from_label(node.event.name)
        yield Row(
            f"{mark.kind} among {plural(mark.ranks, 'rank')}",
            1,
            message_bytes=mark.size_bytes,
            module=site.module,
            source=site.source,
            code=site.code,
            library=Frame(*site.path[-1]) if site.in_library else None,
            path=tuple(Frame(*call[:2]) for call in site.path),
        )
    for child in node.children:
        yield from _rows(child, site)
