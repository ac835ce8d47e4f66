"""Which operators differ between two operator tables, likeliest cause first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.count.rows import sort_into, total
from pytest_opprof.model.metrics import row_field
from pytest_opprof.model.work import Row, file_of

# Three steps say little about a time's noise, so a change must be past all of these.
_MIN_GROWTH = 0.2
_NOISES = 3
_MIN_SHARE_OF_STEP = 0.05
_COUNTED = ("calls", "flops", "allocated_bytes", "syncs")


def _line(row: Row) -> Hashable:
    """By its text and not its number: a line that merely moved is the same line."""
    return file_of(row.innermost.source), row.innermost.code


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

    @property
    def clear_delta_us(self) -> float:
        """The change in time, or 0 where it could be noise."""
        sides = [row for row in (self.old, self.new) if row]
        least_us = _MIN_GROWTH * min(row.time_us for row in sides) if sides[1:] else 0
        noise_us = max(least_us, _NOISES * sum(row.noise_us for row in sides) if sides[1:] else 0)
        return delta_us if abs(delta_us := self.delta("time_us")) > noise_us else 0.0

    @property
    def changed_arguments(self) -> list[str]:
        known = [
            row.arguments for row in (self.old, self.new) if row and (row.path or row.arguments)
        ]
        if len(known) < 2:
            return []  # one side's are unknown
        old, new = known
        names = (name for name in {**new, **old} if old.get(name) != new.get(name))
        return [_describe_argument(name, old.get(name), new.get(name)) for name in names]

    def changed(self, field: str) -> bool:
        """Whether both sides have the operator, and describe it differently."""
        return bool(self.old and self.new and getattr(self.old, field) != getattr(self.new, field))

    @property
    def work_changed(self) -> bool:
        counted = any(abs(self.delta(field)) > 0.005 for field in _COUNTED)
        return counted or self.changed("dtype") or bool(self.changed_arguments)


def _describe_argument(name: str, old: str | None, new: str | None) -> str:
    if "" in (old, new):
        return f"{'now' if old is None else 'no longer'} gets {name}"
    absent = (
        "contiguous" if name.endswith("layout") else "False" if "True" in (old, new) else "default"
    )
    return f"{name} {old or absent} -> {new or absent}"


def pair_rows(old: Iterable[Row], new: Iterable[Row]) -> list[Culprit]:
    """Every operator of either table, beside its counterpart."""
    old, new = list(old), list(new)
    # A generated kernel goes by its name, since how many of its lines are known varies.
    before, after = (
        sort_into((row for row in side if row.compiled == "generated"), lambda row: row.name)
        for side in (old, new)
    )
    generated = [
        Culprit(*(total(side[name]) if name in side else None for side in (before, after)))
        for name in before | after
    ]
    old, new = ([row for row in side if row.compiled != "generated"] for side in (old, new))
    return generated + _pair_by_place(old, new)


def _pair_by_place(old: list[Row], new: list[Row]) -> list[Culprit]:
    # Where one side lacks modules or lines, they must not keep rows apart.
    if old and new and any(row.path for row in old) != any(row.path for row in new):
        old, new = ([replace(row, library=None) for row in side] for side in (old, new))
    levels = _MATCHES
    kept_lines = {_line(row) for row in new if row.source}
    if any(row.module for row in old) != any(row.module for row in new):
        levels = _MATCHES[2:]
    if any(row.source for row in old) != any(row.source for row in new):
        levels = _MATCHES[3:]
    pairs = []
    for key in levels:
        # An operator that left a line which is still there has not moved to another.
        loose = key in _MATCHES[1::2] and len(levels) > 1
        by_fate = sort_into(old, lambda row: _line(row) in kept_lines) if loose else {False: old}
        stays = by_fate.get(True, [])
        before, after = sort_into(by_fate.get(False, []), key), sort_into(new, key)
        pairs += [
            _pair(before.pop(same), after.pop(same)) for same in list(after) if same in before
        ]
        old, new = ([row for rows in side.values() for row in rows] for side in (before, after))
        old += stays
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
    # One operator may take over from another on the same line, and add nothing.
    by_line: dict[Hashable, float] = defaultdict(float)
    for rows, sign in ((new, 1), (old, -1)) if decisive else ():
        for row in rows:
            by_line[_line(row)] += sign * getattr(row, decisive or "")

    def growth(pair: Culprit) -> float:
        return max(0.0, min(pair.delta(decisive), by_line[_line(pair.row)])) if decisive else 0.0

    def weight(pair: Culprit) -> float:
        counted = sum(pair.delta(field) / wholes[field] for field in ("allocated_bytes", "flops"))
        return counted + pair.clear_delta_us / wholes["time_us"]

    def took_longer(pair: Culprit) -> bool:
        return pair.clear_delta_us > _MIN_SHARE_OF_STEP * wholes["time_us"]

    def rank(pair: Culprit) -> tuple[float, ...]:
        adds = pair.work_changed and weight(pair) >= 0 and pair.new is not None
        if slower and not decisive:
            return -(took_longer(pair) * (1 + pair.work_changed)), -adds, -weight(pair)
        more_calls = pair.delta("calls") > 0 < growth(pair)
        return -growth(pair), -more_calls, -adds, -pair.work_changed, -weight(pair)

    found = [p for p in pairs if p.work_changed or growth(p) or (slower and took_longer(p))]
    return sorted(found, key=rank)
