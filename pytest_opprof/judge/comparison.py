"""One metric's time against the baseline's, in the figures that every output shows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_opprof.judge.evidence import Check
from pytest_opprof.judge.result import Verdict
from pytest_opprof.judge.rule import Interval
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.timing import Timing, median_us
from pytest_opprof.model.units import format_change, format_us


@dataclass(frozen=True)
class Comparison:
    metric: str
    tolerance: float | None
    log_ratio: float
    log_interval: Interval
    new: list[Timing]  # the samples that the estimate rests on
    old: list[Timing]
    baseline_us: float
    verdict: Verdict = "unchanged"
    remark: str = ""  # follows the figures
    open: bool = False
    paired: bool = False
    outdated: bool = False  # the stored time no longer fits this machine

    @property
    def time_us(self) -> float:
        return median_us(self.new, self.metric)

    @property
    def change(self) -> float:
        return math.expm1(self.log_ratio)

    @property
    def interval(self) -> tuple[float, float]:
        return math.expm1(self.log_interval.low), math.expm1(self.log_interval.high)

    @property
    def is_suspect(self) -> bool:
        return self.tolerance is not None and abs(self.log_ratio) > math.log1p(self.tolerance)

    @property
    def check(self) -> Check:
        low, high = map(format_change, self.interval)
        which = "" if self.metric == "time_us" else f"{METRICS[self.metric].words} "
        figures = (
            f"{which}{format_us(self.time_us)}, was "
            f"{format_us(self.baseline_us)}: {format_change(self.change)} ({low} to {high})"
        )
        reason = figures + self.remark
        return Check(self.verdict, self.metric, reason, self.open, self.is_suspect, about_time=True)
