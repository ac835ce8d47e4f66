"""One metric's time against the baseline's, in the figures that every output shows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_opprof.judge.estimators import Estimate
from pytest_opprof.judge.evidence import Check
from pytest_opprof.judge.result import Verdict
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.timing import Timing, median_us
from pytest_opprof.model.units import format_change, format_us


@dataclass(frozen=True)
class Comparison:
    metric: str
    tolerance: float | None
    estimate: Estimate
    new: list[Timing]  # the samples that the estimate rests on
    old: list[Timing]
    baseline_us: float
    verdict: Verdict = "unchanged"
    remark: str = ""  # follows the figures
    open: bool = False
    outdated: bool = False  # the stored time no longer fits this machine
    lowest: float = math.inf  # a log ratio that the machine's state could also account for

    @property
    def time_us(self) -> float:
        return median_us(self.new, self.metric)

    @property
    def change(self) -> float:
        return math.expm1(self.estimate.value)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.estimate.interval
        return math.expm1(min(low, self.lowest)), math.expm1(high)

    @property
    def check(self) -> Check:
        low, high = map(format_change, self.interval)
        which = "" if self.metric == "time_us" else f"{METRICS[self.metric].words} "
        figures = (
            f"{which}{format_us(self.time_us)}, was "
            f"{format_us(self.baseline_us)}: {format_change(self.change)} ({low} to {high})"
        )
        suspect = abs(self.estimate.value) > math.log1p(self.tolerance or 0)
        return Check(self.verdict, self.metric, figures + self.remark, self.open, suspect)
