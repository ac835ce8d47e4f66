"""Arithmetic on the rows of operator tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import median
from typing import Any

from msgspec.structs import replace

from pytest_opprof.model.work import Row

_MOST_ROWS = 250  # keeps a baseline small
_WHOLE = ("flops", "allocated_bytes", "peak_bytes", "kept_bytes", "message_bytes")


def _identity(row: Row) -> Hashable:
    return row.name, row.dtype, row.module, row.source, row.library, row.compiled


def sort_into(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Hashable, list[Row]]:
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def group(calls: Iterable[Row]) -> list[Row]:
    return [total(rows) for rows in sort_into(calls, _identity).values()]


def total(rows: list[Row]) -> Row:
    """Their sum, described by the costliest."""
    if len(rows) == 1:
        return rows[0]
    fields = ("calls", "time_us", "noise_us", "syncs", "python_calls", *_WHOLE)
    sums: dict[str, Any] = {field: sum(getattr(row, field) for row in rows) for field in fields}
    sums["fused"] = tuple(dict.fromkeys(line for row in rows for line in row.fused))
    return replace(max(rows, key=lambda row: (row.flops, row.allocated_bytes)), **sums)


def per_step(tables: list[list[Row]]) -> list[Row]:
    """One table from those of several steps, longest first: mean counts, and the least times."""
    # Dropping detail gives the same rows in every run, which a cut by time does not.
    details: list[dict[str, Any]] = [
        {"module": ""},
        {"library": None, "path": ()},
        {"source": "", "code": "", "fused": ()},
    ]
    for detail in details:
        if len({_identity(row) for table in tables for row in table}) > _MOST_ROWS:
            tables = [group(replace(row, **detail) for row in table) for table in tables]
    steps = len(tables)
    merged = []
    for rows in sort_into((row for table in tables for row in table), _identity).values():
        whole = total(rows[::-1])  # a later step describes it, being the more settled
        # By the call, since steps may differ in their calls. A stall only ever adds time.
        times_us = sorted(row.time_us / row.calls * whole.calls / steps for row in rows)
        merged.append(
            replace(
                whole,
                calls=round(whole.calls / steps, 2),
                syncs=round(whole.syncs / steps, 2),
                time_us=max(0.1, round(times_us[0], 1)),
                noise_us=round(median(times_us) - times_us[0], 1),
                **{field: getattr(whole, field) // steps for field in _WHOLE},
            )
        )
    if len(merged) > _MOST_ROWS:
        merged.sort(key=lambda row: (-row.flops, -row.allocated_bytes, -row.calls, row.name))
        rest = total(merged[_MOST_ROWS:])
        merged[_MOST_ROWS:] = [
            Row("(others)", rest.calls, round(rest.time_us, 1), rest.flops, rest.allocated_bytes)
        ]
    return sorted(merged, key=lambda row: -row.time_us)
