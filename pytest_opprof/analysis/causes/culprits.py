"""Which operators differ between two operator tables, likeliest cause first."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.analysis.work.rows import sort_into, total
from pytest_opprof.model.metrics import row_field
from pytest_opprof.model.work import Row

# Profiled times are noisy, so time alone makes a culprit only past both of these.
_MIN_GROWTH = 0.2
_MIN_SHARE_OF_STEP = 0.05
_COUNTED = ("calls", "flops", "allocated_bytes", "syncs")


def _line(row: Row) -> Hashable:
    """By its text and not its number: a line that merely moved is the same line."""
    return row.source.rpartition(":")[0], row.code


# From certain to likely: the same call; an edited line; a renamed module; the same operator.
_MATCHES: tuple[Callable[[Row], Hashable], ...] = (
    lambda row: (row.name, row.module, _line(row)),
    lambda row: (row.name, row.module),
    lambda row: (row.name, _line(row)),
    lambda row: row.name,
)


class Culprit(Struct):
    """One operator on both sides. It appeared if `old` is None and vanished if `new` is."""

    old: Row | None
    new: Row | None

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def is_timed(self) -> bool:
        """A baseline from other hardware, or of work alone, has no times to differ from."""
        return self.old is None or self.old.time_us > 0

    def delta(self, field: str) -> float:
        if field == "time_us" and not self.is_timed:
            return 0.0
        return float(getattr(self.new, field, 0) - getattr(self.old, field, 0))

    def changed(self, field: str) -> bool:
        """Whether both sides have the operator, and describe it differently."""
        return bool(self.old and self.new and getattr(self.old, field) != getattr(self.new, field))

    @property
    def work_changed(self) -> bool:
        counted = any(abs(self.delta(field)) > 0.005 for field in _COUNTED)
        return counted or self.changed("dtype")


def pair_rows(old: Iterable[Row], new: Iterable[Row]) -> list[Culprit]:
    """Every operator of either table, beside its counterpart."""
    old, new = list(old), list(new)
    # Where one side lacks modules or lines, they must not keep rows apart.
    levels = _MATCHES
    if any(row.module for row in old) != any(row.module for row in new):
        levels = _MATCHES[2:]
    if any(row.source for row in old) != any(row.source for row in new):
        levels = _MATCHES[3:]
    pairs = []
    for key in levels:
        before, after = sort_into(old, key), sort_into(new, key)
        pairs += [_pair(before.pop(one), after.pop(one)) for one in list(after) if one in before]
        old, new = ([row for rows in side.values() for row in rows] for side in (before, after))
    return pairs + [Culprit(None, row) for row in new] + [Culprit(row, None) for row in old]


def _pair(old: list[Row], new: list[Row]) -> Culprit:
    before, after = total(old), total(new)
    # Of several rows, the one with a dtype that is new tells the most.
    dtypes = {row.dtype for row in old}
    if fresh := [row for row in new if row.dtype not in dtypes]:
        after = replace(after, dtype=fresh[0].dtype)
    elif dtypes == {row.dtype for row in new}:
        before = replace(before, dtype=after.dtype)
    return Culprit(before, after)


def find_culprits(
    old: list[Row], new: list[Row], *, slower: bool, metric: str | None = None
) -> list[Culprit]:
    """What made `metric` grow; other counted changes; then, if `slower`, changes in time alone."""
    pairs = pair_rows(old, new)
    wholes = {
        field: max(sum(getattr(row, field) for row in side) for side in (old, new)) or 1
        for field in ("time_us", "allocated_bytes", "flops")
    }
    decisive = row_field(metric)

    def growth(pair: Culprit) -> float:
        return max(0.0, pair.delta(decisive)) if decisive else 0.0

    def weight(pair: Culprit) -> float:
        return sum(pair.delta(field) / whole for field, whole in wholes.items())

    def took_longer(pair: Culprit) -> bool:
        least_us = _MIN_GROWTH * getattr(pair.old, "time_us", 0)
        return pair.delta("time_us") > max(least_us, _MIN_SHARE_OF_STEP * wholes["time_us"])

    found = [p for p in pairs if p.work_changed or growth(p) or (slower and took_longer(p))]
    return sorted(found, key=lambda pair: (not pair.work_changed, -growth(pair), -weight(pair)))
