"""The trial's conditions. Every opprof run has default settings."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driver import neighbours, run_benchmark, run_opprof, write_project

LEVELS = (0.05, 0.10, 0.25, 0.50)
_RUNS_PER_BASELINE = 5
_ABOUT_1_MS = ("matmul", "softmax", "conv_block", "attention", "mlp_training", "spin_1ms")

Plan = dict[str, float]


@dataclass
class Trial:
    folder: Path
    names: list[str]
    runs: int

    @property
    def unchanged(self) -> Plan:
        return dict.fromkeys(self.names, 0.0)

    def mixed(self) -> Iterator[Plan]:
        """Plans in which each workload meets each slowdown once."""
        for shift in range(len(LEVELS)):
            yield {name: LEVELS[(n + shift) % len(LEVELS)] for n, name in enumerate(self.names)}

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
    slowed = [*trial.mixed(), *[dict.fromkeys(trial.names, 0.25)] * (trial.runs // 10)]
    for number in range(trial.runs):
        if number % _RUNS_PER_BASELINE == 0:
            trial.update(trial.unchanged)
        trial.stored("quiet", trial.unchanged)
        # Spread over the runs, so that slowdowns meet every baseline.
        for index, plan in enumerate(slowed):
            if index * trial.runs // len(slowed) == number:
                trial.stored("quiet", plan)


def stored_busy(trial: Trial) -> None:
    """Half of the runs meet a baseline from a quiet machine, half one from a busy machine."""
    trial.update(trial.unchanged)
    with neighbours(2):
        for number in range(trial.runs):
            if number == (trial.runs + 1) // 2:
                trial.update(trial.unchanged)
            trial.stored("busy", trial.unchanged)


def paired_quiet(trial: Trial) -> None:
    for plan in [*[trial.unchanged] * trial.runs, *trial.mixed()]:
        trial.paired("quiet", plan)
    for _ in range(trial.runs // 10):
        trial.paired("quiet", dict.fromkeys(trial.names, 0.10))


def paired_busy(trial: Trial) -> None:
    with neighbours(2):
        for _ in range(trial.runs):
            trial.paired("busy", trial.unchanged)


def xdist(trial: Trial) -> None:
    trial.update(trial.unchanged)
    for _ in range(max(1, trial.runs // 5)):
        trial.stored("-n 2", trial.unchanged, "-n2")
    trial.stored("-n 2", next(trial.mixed()), "-n2")
    trial.paired("-n 2", trial.unchanged, "-n2")


def benchmark(trial: Trial) -> None:
    baseline, _ = run_benchmark(trial.project(trial.unchanged))
    for plan in [*[trial.unchanged] * max(1, trial.runs // 5), next(trial.mixed())]:
        trial.benchmark("quiet", plan, baseline)
    with neighbours(2):
        trial.benchmark("busy", trial.unchanged, baseline)


def speed(trial: Trial) -> None:
    """Thirty unchanged tests of about 1 ms under each tool, in turns."""
    plan = {f"{name}-{copy}": 0.0 for name in _ABOUT_1_MS for copy in range(5)}
    trial.update(plan)
    for _ in range(max(1, trial.runs // 5)):
        trial.stored("30 x 1 ms", plan)
        trial.log("pytest-benchmark", "30 x 1 ms", plan, {}, run_benchmark(trial.project(plan))[1])


PARTS: dict[str, Callable[[Trial], None]] = {
    part.__name__.replace("_", "-"): part
    for part in (stored_quiet, paired_quiet, speed, benchmark, stored_busy, paired_busy, xdist)
}
