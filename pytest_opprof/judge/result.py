"""The judge's answer for one measurement: everything that a renderer may show."""

from __future__ import annotations

from typing import Literal, get_args

from msgspec import Struct

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.causes.places import Edit
from pytest_opprof.model.headroom import Headroom
from pytest_opprof.model.sweeps import Growth
from pytest_opprof.model.work import Work

Verdict = Literal[
    "over_budget",
    "regressed",
    "not_compared",
    "unmeasured",
    "inconclusive",
    "new",
    "improved",
    "unchanged",
]
ComparedWith = Literal["source", "samples", "work", "ref"]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)


class Part(Struct):
    """The time of a region, of a stream's items, or of first calls in fresh processes."""

    metric: str
    time_us: float
    budget_us: float | None = None
    baseline_us: float | None = None
    change: float | None = None
    change_interval: tuple[float, float] | None = None
    tolerance: float | None = None


class Result(Struct, kw_only=True):
    test: str  # pytest's node id
    name: str | None = None  # of the measurement, where a test has several
    device: str = "cpu"
    machine: str | None = None  # the name of its baseline folder
    conditions: str = ""  # such as "cpu, 1 thread"
    verdict: Verdict
    fails: bool = False
    metric: str | None = None  # what decided: "time_us", "wall_us", "speedup" or a count's name
    reason: str = ""  # one sentence with the figures, without the verdict's word
    further_reasons: list[str] = []  # the same for whatever else has regressed
    causes: list[str] = []  # what kind of change it is, a sentence each
    notes: list[str] = []  # further sentences: changed counts, caveats, what to try
    compared_with: ComparedWith | None = None
    baseline_commit: str | None = None
    base_commit: str | None = None  # of the base branch, if that had regressed already
    no_source: str | None = None  # why the baseline's code did not run, although it differs
    renamed: str | None = None  # of a new test: the baseline that it probably had
    processes: int = 0
    budgets: dict[str, float] = {}  # by marker argument, such as {"budget_us": 800}
    tolerance: float | None = None  # for time, as a fraction
    time_us: float | None = None
    wall_us: float | None = None
    baseline_us: float | None = None
    baseline_wall_us: float | None = None
    mean_us: float | None = None  # of wall time, where that was compared too
    baseline_mean_us: float | None = None
    first_call_us: float | None = None
    change: float | None = None  # 0.28 is 28% slower; of the wall or mean time if that decided
    change_interval: tuple[float, float] | None = None
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    items: float | None = None  # that one step processes
    parts: list[Part] = []
    growth: list[Growth] = []  # of a sweep, whose largest size stands for it
    folded: bool = False  # a smaller size, which adds nothing to the largest's verdict
    samples_us: list[list[float]] = []  # step times, one list per process
    baseline_samples_us: list[list[float]] = []
    work: Work | None = None
    baseline_work: Work | None = None
    culprits: list[Culprit] = []  # likeliest first
    edits: list[Edit] = []  # likeliest first
    slower_by_us: float = 0.0  # 0 unless time regressed
    regressed: list[str] = []  # every metric that did, the most telling first
    headroom: Headroom | None = None  # if it was asked for
    stored: bool = False  # this run wrote it as the new baseline

    @property
    def label(self) -> str:
        return self.test if self.name is None else f"{self.test} ({self.name})"

    @property
    def all_notes(self) -> list[str]:
        return [*self.further_reasons, *self.notes]

    def part(self, metric: str | None) -> Part | None:
        return next((part for part in self.parts if part.metric == metric), None)

    @property
    def items_per_s(self) -> float | None:
        """By wall time, which is what users of the step wait for."""
        step_us = self.mean_us or self.wall_us
        return self.items / step_us * 1e6 if self.items and step_us else None

    @property
    def compared_us(self) -> tuple[float | None, float | None]:
        """The time and the baseline's that `change` is about."""
        return {
            "": (self.time_us, self.baseline_us),
            "wall": (self.wall_us, self.baseline_wall_us),
            "mean": (self.mean_us, self.baseline_mean_us),
        }[self.compared_time]

    @property
    def compared_time(self) -> str:
        """The word for those times, unless they are `time_us` and `baseline_us`."""
        if self.metric == "wall_us" and self.baseline_wall_us not in (None, self.baseline_us):
            return "wall"
        has_both = self.baseline_mean_us is not None or self.change is None
        return "mean" if self.metric == "mean_us" and has_both else ""

    @property
    def share_explained(self) -> float | None:
        """How much of a slowdown the culprits account for, net of those that got faster."""
        listed = [culprit for culprit in self.culprits if culprit.is_timed]
        if not (self.slower_by_us and listed):
            return None
        return min(
            1.0, max(0.0, sum(culprit.clear_delta_us for culprit in listed) / self.slower_by_us)
        )

    @property
    def flops_per_s(self) -> float | None:
        flops = self.work and self.work.median("flops")
        return flops / self.time_us * 1e6 if flops and self.time_us else None
