"""The report's line plots: memory over a step, and growth with a size. Positions are in percent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_opprof.judge.result import Result
from pytest_opprof.model.sweeps import Growth
from pytest_opprof.model.units import format_bytes, format_metric
from pytest_opprof.report.plots import Axis

_ROOM_ABOVE = 1.08  # so that the highest point is not on the frame


class Curves(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]  # by side; y counts from the top
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: float | None = None  # the height of a budget


def memory_plot(result: Result) -> Curves | None:
    sides = {"baseline": result.baseline_work, "current": result.work}
    levels = {
        side: [(work.median("total_bytes") or 0) * percent / 100 for percent in work.memory_curve]
        for side, work in sides.items()
        if work and len(work.memory_curve) > 1 and work.median("total_bytes")
    }
    if "current" not in levels:
        return None
    most_bytes, budget = max(map(max, levels.values())), result.budgets.get("budget_total_bytes")
    budget = budget if budget and budget < 2 * most_bytes else None  # or it would squash the lines
    axis = Axis(0, _ROOM_ABOVE * max(most_bytes, budget or 0, 1))
    lines = {
        side: [
            (round(100 * n / (len(own) - 1), 1), _down(axis, size)) for n, size in enumerate(own)
        ]
        for side, own in levels.items()
    }
    y_ticks = [(_down(axis, tick), format_bytes(tick)) for tick in axis.ticks]
    return Curves(lines, [(0, "start"), (100, "end")], y_ticks, budget and _down(axis, budget))


def growth_plot(growth: Growth) -> Curves:
    """On logarithmic axes, where the exponent is the slope."""
    sides: dict[str, Sequence[float | None]] = {
        "baseline": growth.baseline_values,
        "current": growth.values,
    }
    values = sorted(value for own in sides.values() for value in own if value)
    x_axis = Axis(math.log(growth.sizes[0]), math.log(growth.sizes[-1]))
    y_axis = Axis(math.log(values[0] / 1.3), math.log(values[-1] * 1.3))
    lines = {
        side: [
            (x_axis.at(math.log(size)), _down(y_axis, math.log(value)))
            for size, value in zip(growth.sizes, own, strict=False)
            if value
        ]
        for side, own in sides.items()
    }
    ends = {values[0], values[-1]} if values[-1] > 1.2 * values[0] else {values[-1]}
    shown_sizes = growth.sizes[:: -math.ceil(len(growth.sizes) / 6)]
    return Curves(
        {side: points for side, points in lines.items() if points},
        [(x_axis.at(math.log(size)), f"{size:,}") for size in shown_sizes],
        [(_down(y_axis, math.log(end)), format_metric(growth.metric, end)) for end in sorted(ends)],
    )


def _down(axis: Axis, value: float) -> float:
    return round(100 - axis.at(value), 1)
