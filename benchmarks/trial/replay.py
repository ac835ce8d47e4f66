"""Tries today's rules offline, on recordings that hold every sample a rule could ask for."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from driver import neighbours, run_opprof, write_project
from msgspec.structs import replace
from parts import FLAGS, Trial
from tables import rates

from pytest_opprof.baselines.format import for_baseline
from pytest_opprof.judge.evidence import Evidence, Rules, Sample
from pytest_opprof.judge.limits import BASELINE_PROCESSES
from pytest_opprof.judge.stopping import next_sample
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.timing import Pair, Timing, steps_us

_SLOWDOWNS = {"source": (0, 0.15, 0.25), "ref": (0, 0.1), "samples": (0, 0.25, 0.5, 1.0)}


def record(trial: Trial, busy: int) -> None:
    plan, folder = trial.plan(0), trial.folder / "recordings"
    folder.mkdir(parents=True, exist_ok=True)
    trial.update("quiet", plan)
    write_project(trial.project, plan, comment="recording")
    with neighbours(busy):
        for _, gate in itertools.product(range(trial.runs), ("source", "samples")):
            target = folder / f"{gate}-{time.time_ns()}.jsonl"
            run = run_opprof(trial.project, plan, FLAGS[gate], TRIAL_RECORDING=str(target))
            print(f"{target.name}: {run['wall_s']:.0f} s", flush=True)


def replay(folder: Path) -> None:
    for gate, slowdowns in _SLOWDOWNS.items():
        verdicts = defaultdict(list)
        for (recorded, tests), level in itertools.product(_cases(folder, gate), slowdowns):
            verdicts[level].append(_judge(recorded, level, Rules(tests=tests)))
        print(gate, "false alarms, improved, no verdict, caught:", *rates(verdicts), sep="  ")


def _cases(folder: Path, gate: str) -> Iterator[tuple[Evidence, int]]:
    """With how many tests share its run."""
    paths = sorted(folder.glob(f"recordings/{'samples' if gate == 'samples' else 'source'}-*"))
    runs = [msgspec.json.Decoder(Evidence).decode_lines(path.read_bytes()) for path in paths]
    if gate != "samples":
        old_side = "ref" if gate == "ref" else "source"
        yield from ((replace(one, old_side=old_side), len(run)) for run in runs for one in run)
        return
    # Each recording serves as the baseline of every other.
    for old, new in itertools.permutations(runs, 2):
        for before, now in zip(old, new, strict=True):
            baseline = replace(before.record, samples=before.record.samples[:BASELINE_PROCESSES])
            yield replace(now, baseline=for_baseline(baseline)), len(new)


def _judge(recorded: Evidence, slowdown: float, rules: Rules) -> str:
    first, *further = (_slowed(sample, slowdown) for sample in recorded.record.samples)
    evidence = replace(recorded, record=replace(recorded.record, samples=[first]), pairs=[])
    while need := next_sample(evidence, rules):
        if need.paired:
            pair = recorded.pairs[len(evidence.pairs)]
            evidence = evidence.add(Sample(pair=Pair(_slowed(pair.new, slowdown), pair.old)))
        else:
            evidence = evidence.add(Sample(alone=further[need.number - 1]))
    return decide(evidence, rules).result.verdict


def _slowed(sample: Timing, slowdown: float) -> Timing:
    rounds = zip(sample.wall_us, steps_us(sample, "wall_us"), strict=True)
    return replace(
        sample,
        wall_us=[wall_us + slowdown * step_us for wall_us, step_us in rounds],
        cpu_us=[cpu_us * (1 + slowdown) for cpu_us in sample.cpu_us],
    )
