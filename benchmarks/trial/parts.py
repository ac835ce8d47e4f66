"""The trial's conditions. Every opprof run but the fine ones has default settings."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driver import Plan, commit, neighbours, run_benchmark, run_opprof, write_project

FLAGS = {"source": "--opprof", "samples": "--opprof-stored-only", "ref": "--opprof-against=HEAD"}
_ABOUT_1_MS = ("matmul", "softmax", "conv_block", "attention", "mlp_training", "spin_1ms")


@dataclass
class Trial:
    folder: Path
    names: list[str]
    runs: int
    copies: int = 2  # of each workload in one run

    @property
    def project(self) -> Path:
        return self.folder / "project"

    def plan(self, *slowdowns: float) -> Plan:
        """A copy of each workload, with inputs of its own, for each slowdown."""
        return {f"{name}-{n}": level for n, level in enumerate(slowdowns) for name in self.names}

    def log(self, gate: str, condition: str, plan: Plan, run: dict[str, Any]) -> None:
        with (self.folder / "runs.jsonl").open("a") as file:
            print(
                json.dumps({"gate": gate, "condition": condition, "plan": plan, **run}), file=file
            )
        print(f"{gate}, {condition}: {run['wall_s']:.0f} s", flush=True)

    def update(self, condition: str, plan: Plan) -> None:
        """Starts a repository whose one commit holds this plan and its baselines."""
        shutil.rmtree(self.project, ignore_errors=True)
        write_project(self.project, plan)
        self.log("update", condition, plan, run_opprof(self.project, plan, "--opprof-update"))
        commit(self.project)

    def check(self, gate: str, condition: str, plan: Plan, *args: str) -> None:
        write_project(self.project, plan, comment="Unchanged code differs in this comment.")
        self.log(gate, condition, plan, run_opprof(self.project, plan, FLAGS[gate], *args))

    def repeat(self, gate: str, condition: str, slowdown: float, *args: str) -> None:
        """Unchanged code `runs` times, and a slowdown after every fifth of those."""
        for number in range(self.runs):
            self.check(gate, condition, self.plan(*[0] * self.copies), *args)
            if number % 5 == 0:
                self.check(gate, condition, self.plan(*[slowdown] * self.copies), *args)

    def record_baselines(self) -> None:
        self.update("quiet", self.plan(*[0] * self.copies))


def source(trial: Trial) -> None:
    trial.record_baselines()
    trial.repeat("source", "quiet", 0.15)


def busy(trial: Trial) -> None:
    trial.record_baselines()
    with neighbours(2):
        trial.repeat("source", "busy", 0.15)


def fine(trial: Trial) -> None:
    trial.record_baselines()
    trial.repeat("source", "tolerance 0.01", 0.03, "-o", "opprof_tolerance=0.01")


def samples(trial: Trial) -> None:
    trial.record_baselines()
    trial.repeat("samples", "quiet", 1.0)


def ref(trial: Trial) -> None:
    shutil.rmtree(trial.project, ignore_errors=True)
    commit(write_project(trial.project, trial.plan(*[0] * trial.copies)))
    trial.repeat("ref", "quiet", 0.1)


def xdist(trial: Trial) -> None:
    trial.update("quiet", trial.plan(0))
    for slowdown in (0, 0.25):
        trial.check("source", "-n 2", trial.plan(slowdown), "-n2")


def benchmark(trial: Trial) -> None:
    """pytest-benchmark on unchanged code, under --benchmark-compare-fail=median:10%."""
    plan = trial.plan(0)
    baseline, _ = run_benchmark(write_project(trial.project, plan))
    for condition, busy in (("quiet", 0), ("busy", 2)):
        for _ in range(max(1, trial.runs // 2)):
            with neighbours(busy):
                medians, wall_s = run_benchmark(trial.project)
            results = {
                name: {"verdict": "regressed" if median > 1.1 * baseline[name] else "unchanged"}
                for name, median in medians.items()
            }
            trial.log("pytest-benchmark", condition, plan, {"results": results, "wall_s": wall_s})


def speed(trial: Trial) -> None:
    """Thirty unchanged tests of about 1 ms under each tool, in turns."""
    plan = {f"{name}-{copy}": 0.0 for name in _ABOUT_1_MS for copy in range(5)}
    for _ in range(trial.runs):
        trial.update("30 x 1 ms", plan)
        trial.check("source", "30 x 1 ms", plan)
        run = {"results": {}, "wall_s": run_benchmark(trial.project)[1]}
        trial.log("pytest-benchmark", "30 x 1 ms", plan, run)


PARTS: dict[str, Callable[[Trial], None]] = {
    part.__name__: part for part in (speed, source, busy, ref, fine, samples, xdist, benchmark)
}
