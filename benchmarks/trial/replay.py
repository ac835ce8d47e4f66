"""Tries the stored-baseline rule offline, on raw samples and in the order they were taken.

A recording cannot be asked for more, so the rule takes no laps here, and catches less than live.
"""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from pathlib import Path

from driver import neighbours, run_opprof, write_project
from msgspec.structs import replace
from parts import LEVELS
from tables import false_alarms, no_verdict, share

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import Timing
from pytest_opprof.store.format import decode


def record(folder: Path, names: list[str], runs: int, busy: int) -> None:
    """An update takes every process's sample, which is all that a later check could ask for."""
    project = write_project(folder / "project", dict.fromkeys(names, 0.0))
    with neighbours(busy):
        for _ in range(runs):
            target = folder / "recordings" / f"{time.time_ns()}-{'busy' if busy else 'quiet'}"
            wall_s = run_opprof(project, "--opprof-update", f"--opprof-baselines={target}")[1]
            print(f"{target.name}: {wall_s:.0f} s", flush=True)


def load(folder: Path) -> list[tuple[str, dict[str, Record]]]:
    recordings = []
    for recording in sorted((folder / "recordings").iterdir()):
        baselines = (decode(path.read_bytes()) for path in recording.rglob("*.json"))
        records = {one.test.partition("[")[2][:-1]: one.measurements[0] for one in baselines}
        recordings.append((recording.name.partition("-")[2], records))
    return recordings


def scaled(sample: Timing, slowdown: float) -> Timing:
    def longer(column: list[float]) -> list[float]:
        return [time_us * (1 + slowdown) for time_us in column]

    return replace(
        sample,
        wall_us=longer(sample.wall_us),
        cpu_us=longer(sample.cpu_us),
        delay_us=longer(sample.delay_us),
        disturbed=sample.disturbed and scaled(sample.disturbed, slowdown),
    )


def judge(old: Record, new: Record, slowdown: float, tests: int) -> Result:
    evidence = Evidence(test="", record=replace(new, samples=[]), baseline=old)
    for sample in new.samples:
        evidence.record.samples.append(scaled(sample, slowdown))
        decision = decide(evidence, Rules(tests=tests, runs=len(new.samples)))
        if not decision.wants_process:
            break
    return decision.result


def replay(folder: Path, names: list[str]) -> None:
    seen: dict[tuple[str, str], dict[float, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for (was, old), (now, new) in itertools.combinations(load(folder), 2):
        for name in (name for name in names if name in old and name in new):
            for level in (0.0, *LEVELS):
                result = judge(old[name], new[name], level, len(names))
                seen[f"{was} -> {now}", name][level].append(result)
                seen[f"{was} -> {now}", "ALL"][level].append(result)
    print("recordings, workload: false alarms; inconclusive; processes; caught at", LEVELS)
    for (condition, name), by_level in sorted(seen.items()):
        verdicts = {level: [one.verdict for one in results] for level, results in by_level.items()}
        processes = sum(one.processes for one in by_level[0]) / len(by_level[0])
        cells = [false_alarms(verdicts[0]), no_verdict(verdicts[0])]
        cells += [f"{processes:.1f}"]
        cells += [share(verdicts[level], "regressed").split()[0] for level in LEVELS]
        print(f"{condition:15}{name:22}" + "".join(f"{cell:>17}" for cell in cells[:2]), *cells[2:])
