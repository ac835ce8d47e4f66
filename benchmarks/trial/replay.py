"""Tries today's rules offline, on recordings that hold every sample a rule could ask for."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import msgspec
from driver import neighbours, run_opprof, write_project
from msgspec.structs import replace
from parts import FLAGS, Trial
from tables import rates

from pytest_opprof.baselines.format import for_baseline
from pytest_opprof.judge.evidence import Evidence, Rules, Sample
from pytest_opprof.judge.limits import BASELINE_PROCESSES
from pytest_opprof.judge.stopping import Take, TurnRule, next_sample, turn_rule
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.timing import Pair, Timing, steps_us

# Each gate's tolerance, if it is not the default, and its slowdowns.
_GATES = {
    "source": (None, (0, 0.15, 0.25)),
    "ref": (None, (0, 0.1)),
    "fine": (0.01, (0, 0.03)),
    "samples": (None, (0, 0.25, 0.5, 1.0)),
}
_DRAWS = 10  # from each recording of pairs
_RUNS_OF_A_STEP = 2  # in one turn: once to warm the caches, and once for the time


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
    print("gate: false alarms, improved, no verdict, caught; seconds for an unchanged test")
    for gate, (tolerance, slowdowns) in _GATES.items():
        verdicts, seconds, chance = defaultdict(list), [], random.Random(0)
        draws = range(1 if gate == "samples" else _DRAWS)
        for (recorded, tests), level, _ in itertools.product(
            _cases(folder, gate), slowdowns, draws
        ):
            rules = Rules(tests=tests, tolerances={"time_us": tolerance} if tolerance else {})
            evidence = _sample(recorded, level, rules, chance)
            verdicts[level].append(decide(evidence, rules).result.verdict)
            seconds += [] if level else [sum(pair.took_s for pair in evidence.pairs)]
        print(gate, *rates(verdicts), f"{fmean(seconds or [0]):.2f}", sep="  ")


def _cases(folder: Path, gate: str) -> Iterator[tuple[Evidence, int]]:
    """With how many tests share its run."""
    paths = sorted(folder.glob(f"recordings/{'samples' if gate == 'samples' else 'source'}-*"))
    runs = [msgspec.json.Decoder(Evidence).decode_lines(path.read_bytes()) for path in paths]
    if gate != "samples":
        old_side = "ref" if gate == "ref" else "source"
        yield from ((replace(test, old_side=old_side), len(run)) for run in runs for test in run)
        return
    # Each recording serves as the baseline of every other.
    for old, new in itertools.permutations(runs, 2):
        for before, now in zip(old, new, strict=True):
            baseline = replace(before.record, samples=before.record.samples[:BASELINE_PROCESSES])
            yield replace(now, baseline=for_baseline(baseline)), len(new)


def _sample(recorded: Evidence, slowdown: float, rules: Rules, chance: random.Random) -> Evidence:
    first, *further = (_slowed(sample, slowdown) for sample in recorded.record.samples)
    evidence = replace(recorded, record=replace(recorded.record, samples=[first]), pairs=[])
    evidence.baseline = recorded.baseline and replace(
        recorded.baseline, samples=[] if recorded.pairs else recorded.baseline.samples
    )
    unused: list[Pair] = []
    while need := next_sample(evidence, rules):
        if need.take is not Take.PAIR:
            evidence = evidence.add(Sample(alone=further[need.number - 1]))
            continue
        # The code is equal, so a pair can serve a second time with its sides swapped.
        unused = unused or chance.sample(recorded.pairs, len(recorded.pairs))
        pair = unused.pop()
        new, old = chance.sample([pair.new, pair.old], 2)
        pair = replace(pair, new=_slowed(new, slowdown), old=old, root=need.root)
        evidence = evidence.add(Sample(pair=_cut(pair, turn_rule(evidence, rules))))
    return evidence


def _cut(pair: Pair, enough: TurnRule) -> Pair:
    """To the turns that today's rule would have taken."""
    ratios: list[float] = []
    spent_s = saved_s = 0.0
    for new_us, old_us in zip(*(steps_us(s, "wall_us") for s in (pair.new, pair.old)), strict=True):
        if saved_s or enough(ratios, spent_s):
            saved_s += _RUNS_OF_A_STEP * 2 * old_us * pair.old.batch / 1e6
        else:
            ratios.append(math.log(new_us / old_us))
            spent_s += max(new_us, old_us) * pair.new.batch / 1e6
    columns = "wall_us", "cpu_us", "delay_us"
    new, old = (
        replace(side, probes_us={}, **{c: getattr(side, c)[: len(ratios)] for c in columns})
        for side in (pair.new, pair.old)
    )
    return replace(pair, new=new, old=old, took_s=max(pair.took_s - saved_s, 2 * spent_s))


def _slowed(sample: Timing, slowdown: float) -> Timing:
    rounds = zip(sample.wall_us, steps_us(sample, "wall_us"), strict=True)
    return replace(
        sample,
        wall_us=[wall_us + slowdown * step_us for wall_us, step_us in rounds],
        cpu_us=[cpu_us * (1 + slowdown) for cpu_us in sample.cpu_us],
    )
