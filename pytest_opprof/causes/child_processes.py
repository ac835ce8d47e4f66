"""What took longer in the processes that a step starts: an import, or a worker's function."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_opprof.model.units import format_us
from pytest_opprof.model.work import Row, Work

# One step was timed, and a shared core can run at two thirds of its speed throughout.
_LEAST_RATIO = 1.5
_LEAST_SHARE = 0.1  # of the slowdown
_MOST_IMPORTS = 3


def describe_children(old: Work, new: Work, slower_by_us: float) -> Iterator[str]:
    if not (old.children and slower_by_us):
        return
    before_us = {row.name: row.time_us for row in old.children}

    def growth_us(row: Row) -> float:
        return row.time_us - before_us.get(row.name, 0)

    grown = [
        row
        for row in sorted(new.children, key=growth_us, reverse=True)
        if row.time_us > _LEAST_RATIO * before_us.get(row.name, 0)
        and growth_us(row) > _LEAST_SHARE * slower_by_us
    ]
    imports = [row for row in grown if row.name.startswith("import ")]
    for row in sorted(imports, key=lambda row: row.name in before_us)[:_MOST_IMPORTS]:
        if row.name in before_us:
            yield f"in a child process, `{row.name}` takes {_times(row, before_us)}"
        else:
            took = format_us(row.time_us)
            yield f"in a child process, `{row.name}` at {row.source} is new, and takes {took}"
    # A function's time includes what it calls, so the least of those that hold most is innermost.
    if functions := [row for row in grown if row not in imports]:
        holding = [row for row in functions if growth_us(row) > growth_us(functions[0]) / 2]
        row = min(holding, key=lambda row: row.time_us)
        yield f"in worker processes, {row.name} at {row.source} takes {_times(row, before_us)}"


def _times(row: Row, before_us: dict[str, float]) -> str:
    was = f", was {format_us(before_us[row.name])}" if row.name in before_us else ""
    return format_us(row.time_us) + was
