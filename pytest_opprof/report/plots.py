"""Where things go in the report's two plots. Positions are percentages of the plot's width."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_opprof.judge.result import Result

_MAX_MARKS_PER_PROCESS = 40
# A budget further than this factor from the samples would squash them into one line.
_MAX_BUDGET_DISTANCE = 3


class Axis(NamedTuple):
    low: float
    high: float

    def at(self, value: float) -> float:
        """The value's position, or the nearer edge if it is off the scale."""
        return round(min(max(100 * (value - self.low) / (self.high - self.low), 0), 100), 1)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high / step) + 1)]


class Strip(NamedTuple):
    """One process's steps."""

    side: str  # "baseline" or "current"
    number: int
    steps: int
    median_us: float
    marks: list[float]  # positions


class SamplePlot(NamedTuple):
    axis: Axis
    strips: list[Strip]
    budget_us: float | None


def change_axis(results: Sequence[Result]) -> Axis:
    """One scale for all rows. It stops at 50%, so that small changes stay legible."""
    reach = [0.1]
    for result in results:
        reach.append(1.5 * (result.tolerance or 0))
        reach.extend(
            1.1 * abs(end) for end in (result.change or 0, *(result.change_interval or ()))
        )
    half = min(math.ceil(max(filter(math.isfinite, reach)) * 10) / 10, 0.5)
    return Axis(-half, half)


def sample_plot(result: Result) -> SamplePlot | None:
    processes = [
        (side, number, steps_us)
        for side, samples in (
            ("baseline", result.baseline_samples_us),
            ("current", result.samples_us),
        )
        for number, sample in enumerate(samples, start=1)
        if (steps_us := sorted(filter(math.isfinite, sample)))
    ]
    if not processes:
        return None
    budget_us = result.budgets.get("budget_us")
    if budget_us is None and result.wall_us == result.time_us:
        budget_us = result.budgets.get("budget_wall_us")
    axis = _sample_axis([steps_us for _, _, steps_us in processes], budget_us)
    strips = [
        Strip(side, number, len(steps_us), statistics.median(steps_us), _marks(steps_us, axis))
        for side, number, steps_us in processes
    ]
    return SamplePlot(axis, strips, budget_us)


def _sample_axis(processes: list[list[float]], budget_us: float | None) -> Axis:
    low = min(steps_us[0] for steps_us in processes)
    # One interrupted step must not decide the scale.
    high = max(min(steps_us[-1], 1.5 * statistics.median(steps_us)) for steps_us in processes)
    if budget_us and low / _MAX_BUDGET_DISTANCE <= budget_us <= high * _MAX_BUDGET_DISTANCE:
        low, high = min(low, budget_us), max(high, budget_us)
    # Wide enough that ticks differ in their three digits.
    margin = max(0.06 * (high - low), 0.03 * high, 0.003)
    return Axis(max(low - margin, 0), high + margin)


def _marks(steps_us: list[float], axis: Axis) -> list[float]:
    """Evenly ranked steps, from the quickest to the slowest."""
    count = min(len(steps_us), _MAX_MARKS_PER_PROCESS)
    stride = (len(steps_us) - 1) / max(count - 1, 1)
    return sorted({axis.at(steps_us[round(rank * stride)]) for rank in range(count)})
