"""The trial's conditions. Every opprof run has default settings."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driver import neighbours, run_benchmark, run_opprof, write_project

LEVELS = (0.05, 0.10, 0.25, 0.50)
_RUNS_PER_BASELINE = 3
_ABOUT_1_MS = ("matmul", "softmax", "conv_block", "attention", "mlp_training", "spin_1ms")

Plan = dict[str, float]


@dataclass
class Trial:
    folder: Path
    names: list[str]
    runs: int

    @property
    def unchanged(self) -> Plan:
        """Each workload twice, with inputs of its own."""
        return {f"{name}-{copy}": 0.0 for copy in range(2) for name in self.names}

    @property
    def once(self) -> Plan:
        return {f"{name}-0": 0.0 for name in self.names}

    def slowed(self, level: float, shift: int) -> Plan:
        """One copy of each workload at `level`, and the other at one of the remaining levels."""
        others = itertools.cycle(other for other in LEVELS if other != level)
        rest = zip(self.names, itertools.islice(others, shift, None), strict=False)
        return dict.fromkeys(self.once, level) | {f"{name}-1": other for name, other in rest}

    @property
    def mixed(self) -> Plan:
        return dict(zip(self.once, itertools.cycle(LEVELS), strict=False))

    def project(self, plan: Plan, name: str = "project") -> Path:
        return write_project(self.folder / name, plan)

    def log(self, gate: str, condition: str, plan: Plan, results: Any, wall_s: float) -> None:
        line = {"gate": gate, "condition": condition, "plan": plan, "results": results}
        with (self.folder / "runs.jsonl").open("a") as file:
            print(json.dumps({**line, "wall_s": wall_s}), file=file)
        print(f"{gate}, {condition}: {wall_s:.0f} s", flush=True)

    def update(self, plan: Plan) -> None:
        shutil.rmtree(self.project(plan) / "baselines", ignore_errors=True)
        self.log("update", "any", plan, *run_opprof(self.project(plan), "--opprof-update"))

    def ensure_baseline(self) -> None:
        if not (self.project({}) / "baselines").exists():
            self.update(self.unchanged)

    def stored(self, condition: str, plan: Plan, *args: str) -> None:
        self.log("stored", condition, plan, *run_opprof(self.project(plan), "--opprof", *args))

    def paired(self, condition: str, plan: Plan, *args: str) -> None:
        against = f"--opprof-against={self.project(self.unchanged, 'other')}"
        self.log("paired", condition, plan, *run_opprof(self.project(plan), against, *args))

    def benchmark(self, condition: str, plan: Plan, baseline: dict[str, float]) -> None:
        """Applies the rule of --benchmark-compare-fail=median:10%."""
        medians, wall_s = run_benchmark(self.project(plan))
        results = {
            name: {"verdict": "regressed" if median > 1.1 * baseline[name] else "unchanged"}
            for name, median in medians.items()
        }
        self.log("pytest-benchmark", condition, plan, results, wall_s)


def stored_quiet(trial: Trial) -> None:
    for number in range(trial.runs):
        if number % _RUNS_PER_BASELINE == 0:
            trial.update(trial.unchanged)
        trial.stored("quiet", trial.unchanged)
        if number % 2:
            trial.stored("quiet", trial.slowed(0.25, number))


def stored_busy(trial: Trial) -> None:
    """The first runs meet a baseline from a quiet machine, the rest one from a busy machine."""
    trial.ensure_baseline()
    with neighbours(2):
        for number in range(trial.runs):
            if number == (trial.runs + 1) // 2:
                trial.update(trial.unchanged)
            trial.stored("busy", trial.unchanged)
    shutil.rmtree(trial.project({}) / "baselines")


def paired_quiet(trial: Trial) -> None:
    for number in range(trial.runs):
        trial.paired("quiet", trial.unchanged)
        if number % 2:
            trial.paired("quiet", trial.slowed(0.10, number))


def paired_busy(trial: Trial) -> None:
    with neighbours(2):
        for _ in range(trial.runs):
            trial.paired("busy", trial.unchanged)


def xdist(trial: Trial) -> None:
    trial.ensure_baseline()
    trial.stored("-n 2", trial.unchanged, "-n2")
    trial.stored("-n 2", trial.mixed, "-n2")
    trial.paired("-n 2", trial.once, "-n2")


def benchmark(trial: Trial) -> None:
    baseline, _ = run_benchmark(trial.project(trial.once))
    for plan in [*[trial.once] * (trial.runs // 2), trial.mixed]:
        trial.benchmark("quiet", plan, baseline)
    with neighbours(2):
        trial.benchmark("busy", trial.once, baseline)


def speed(trial: Trial) -> None:
    """Thirty unchanged tests of about 1 ms under each tool, in turns."""
    plan = {f"{name}-{copy}": 0.0 for name in _ABOUT_1_MS for copy in range(5)}
    own = f"--opprof-baselines={trial.folder / 'speed'}"
    run_opprof(trial.project(plan), "--opprof-update", own)
    for _ in range(trial.runs // 2):
        trial.stored("30 x 1 ms", plan, own)
        trial.log("pytest-benchmark", "30 x 1 ms", plan, {}, run_benchmark(trial.project(plan))[1])


PARTS: dict[str, Callable[[Trial], None]] = {
    part.__name__.replace("_", "-"): part
    for part in (paired_quiet, stored_quiet, speed, xdist, benchmark, stored_busy, paired_busy)
}
