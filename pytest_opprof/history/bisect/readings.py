"""The search's questions, their answers, the figure that it follows, and what it finds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.judge.result import Result
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.work import Work
from pytest_opprof.report.message import explanation

#: "verdict" is a whole paired run, "pair" one pair of processes, "time" such a pair that counts
#: nothing, and "count" the new side's work.
Effort = Literal["verdict", "pair", "time", "count"]


class Question(Struct, frozen=True):
    effort: Effort
    old: str | None  # None for a count
    new: str
    tests: tuple[str, ...] = ()  # none for all that the user's arguments select
    rootdir: str | None = None  # below the top, once the first run has shown it
    todays: tuple[str, ...] = ()  # test files that are taken from the work tree
    repeat: int = 0  # how often it was asked before


class Key(NamedTuple):
    test: str
    name: str | None

    def __str__(self) -> str:
        return self.test if self.name is None else f"{self.test} ({self.name})"


class Reading(Struct, kw_only=True):
    key: Key
    verdict: str
    grown: list[str] = []  # the metrics that regressed, the most telling first
    log_ratios: dict[str, float] = {}  # of new to old, for each time that was compared
    tolerance: float | None = None  # for time
    counts: dict[str, float] = {}
    old_counts: dict[str, float] = {}
    lines: list[str] = []  # as a failure would print them
    op: str | None = None
    source: str | None = None

    @property
    def compared(self) -> bool:
        return bool(self.log_ratios or (self.counts and self.old_counts))

    def change(self, metric: str) -> float | None:
        """As a fraction. None for a count that grew from zero."""
        if metric in self.log_ratios:
            return math.expm1(self.log_ratios[metric])
        was = self.old_counts.get(metric, 0)
        return self.counts[metric] / was - 1 if was > 0 and metric in self.counts else None


class Answer(Struct, kw_only=True):
    readings: list[Reading] = []
    rootdir: str | None = None
    trouble: str | None = None  # such as a test that failed before it measured
    took_s: float = 0.0

    def about(self, key: Key) -> Reading | None:
        return next((reading for reading in self.readings if reading.key == key), None)


def read_result(result: Result) -> Reading:
    times = {
        "time_us": (result.time_us, result.baseline_us),
        "wall_us": (result.wall_us, result.baseline_wall_us),
        "mean_us": (result.mean_us or result.wall_us, result.baseline_mean_us),
    }
    if not result.baseline_mean_us:  # no slow steps recur here, so the median stands for the mean
        times["mean_us"] = times["wall_us"]
    work, old = result.work, result.baseline_work
    if work and old and work.cold_compiles:
        now, was = work.typical_compile, old.compile_like(work)
        times["compile_us"] = (now.total_us, was.total_us) if now and was else (None, None)
    top = result.culprits[0].row if result.culprits else None
    # There is no report to hold the others.
    shown = replace(result, culprits=result.culprits[:3])
    return Reading(
        key=Key(result.test, result.name),
        verdict=result.verdict,
        grown=result.regressed,
        log_ratios={name: math.log(a / b) for name, (a, b) in times.items() if a and b},
        tolerance=result.tolerance,
        counts=_levels(result.work),
        old_counts=_levels(result.baseline_work),
        lines=explanation(shown),
        op=top.name if top else None,
        source=(top.source or None) if top else None,
    )


def _levels(work: Work | None) -> dict[str, float]:
    """One figure for each count, which rises with an occasional step's work too."""
    if work is None:
        return {}
    levels: dict[str, float] = {name: count.median for name, count in work.counts.items()}
    for name, steps in work.series.counts.items() if work.series else ():
        if name in levels and steps:
            levels[name] = max(steps) if name == "peak_bytes" else fmean(steps)
    return levels


# A test's own tolerance for a count may be tighter than the default. So a quarter of the whole
# growth is followed even where the default would let it pass.
_TELLING_SHARE = 0.25


@dataclass(frozen=True)
class Target:
    key: Key
    metric: str
    least: float  # the smallest rise that is worth following

    def span(self, reading: Reading | None) -> tuple[float, float] | None:
        """The old level and the new."""
        if reading and self.metric in reading.log_ratios:
            return 0.0, reading.log_ratios[self.metric]
        if reading and self.metric in reading.counts and self.metric in reading.old_counts:
            return reading.old_counts[self.metric], reading.counts[self.metric]
        return None

    def rise(self, reading: Reading | None) -> float:
        old, new = self.span(reading) or (0, 0)
        return new - old

    @property
    def is_time(self) -> bool:
        return METRICS[self.metric].is_time


def choose_target(ends: Reading, metric: str) -> Target:
    rules = METRICS[metric]
    if rules.is_time:
        tolerance = rules.tolerance if metric == "compile_us" else ends.tolerance
        return Target(ends.key, metric, math.log1p(tolerance or 0))
    was, now = ends.old_counts[metric], ends.counts[metric]
    failing = max((rules.tolerance or 0) * was, rules.least_growth)
    return Target(ends.key, metric, max(0, min(failing, (now - was) * _TELLING_SHARE)))


@dataclass(frozen=True)
class Culprit:
    """A commit that regressed against its parent, by the test's own rules."""

    commit: str
    parent: str
    metric: str
    reading: Reading
    merged_by: str | None = None


@dataclass(frozen=True)
class Unresolved:
    """A regression from `old` to `new` that no single commit could be blamed for."""

    kind: Literal["gradual", "skipped"]
    key: Key
    metric: str
    change: float | None
    old: str
    new: str
    candidates: tuple[str, ...] = ()  # where the commits before `new` do not run


@dataclass
class Findings:
    good: str
    bad: str
    measurements: int = 0
    unjudged: int = 0  # of those: too noisy, or not comparable
    culprits: list[Culprit] = field(default_factory=list)
    unresolved: list[Unresolved] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why each commit did not run
    notes: list[str] = field(default_factory=list)

    @property
    def regressed(self) -> bool:
        return bool(self.culprits or self.unresolved)
