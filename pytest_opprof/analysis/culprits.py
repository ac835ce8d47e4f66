"""Which operators differ between two operator tables, likeliest cause first."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from pytest_opprof.analysis.work import Row

# Profiled times are noisy, so time alone makes a culprit only past both of these.
_MIN_GROWTH = 0.2
_MIN_SHARE_OF_STEP = 0.05


class Culprit(Struct):
    """One operator on both sides. It appeared if `old` is None and vanished if `new` is."""

    old: Row | None
    new: Row | None

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row is not None
        return row

    def delta(self, field: str) -> float:
        return float(getattr(self.new, field, 0) - getattr(self.old, field, 0))

    @property
    def work_changed(self) -> bool:
        return any(self.delta(field) for field in ("calls", "flops", "allocated_bytes"))


def pair_rows(old: Iterable[Row], new: Iterable[Row]) -> list[Culprit]:
    """Every operator of either table, beside its counterpart."""
    before, after = _by_name(old), _by_name(new)
    return [Culprit(before.get(name), after.get(name)) for name in {**after, **before}]


def find_culprits(old: list[Row], new: list[Row], *, slower: bool) -> list[Culprit]:
    """Changes in counted work first, then, if the step is `slower`, changes in time alone."""
    pairs = pair_rows(old, new)
    step_us = sum(row.time_us for row in new) or 1.0
    step_bytes = sum(row.allocated_bytes for row in new) or 1
    step_flops = sum(row.flops for row in new) or 1

    def weight(pair: Culprit) -> float:
        return (
            pair.delta("time_us") / step_us
            + pair.delta("allocated_bytes") / step_bytes
            + pair.delta("flops") / step_flops
        )

    def took_longer(pair: Culprit) -> bool:
        least_us = max(_MIN_GROWTH * getattr(pair.old, "time_us", 0), _MIN_SHARE_OF_STEP * step_us)
        return pair.delta("time_us") > least_us

    found = [pair for pair in pairs if pair.work_changed or (slower and took_longer(pair))]
    return sorted(found, key=lambda pair: (not pair.work_changed, -weight(pair)))


def _by_name(rows: Iterable[Row]) -> dict[str, Row]:
    merged: dict[str, Row] = {}
    for row in rows:
        if (first := merged.get(row.name)) is None:
            merged[row.name] = row
        else:
            merged[row.name] = msgspec.structs.replace(
                first,
                calls=first.calls + row.calls,
                time_us=first.time_us + row.time_us,
                flops=first.flops + row.flops,
                allocated_bytes=first.allocated_bytes + row.allocated_bytes,
            )
    return merged
