"""A simulated machine, and the plugin's loop on its samples: no clock, no process."""

import random

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence, Rules, Sample
from pytest_opprof.judge.stopping import Take, next_sample
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.timing import PROBE, Pair, Timing
from pytest_opprof.model.work import Count, Work

ROUNDS = 12
PAIR_S = 1.0


class Machine:
    """Processes differ by `spread`, whole runs by `shared`, and rounds by `jitter`."""

    def __init__(self, spread=0.03, shared=0.0, jitter=0.02):
        self.random = random.Random(1)
        self.spread, self.shared, self.jitter = spread, shared, jitter

    def sample(self, time_us, core=1.0, on_cpu=1.0):
        time_us *= self.random.lognormvariate(0, self.spread)
        wall_us = [time_us * self.random.lognormvariate(0, self.jitter) for _ in range(ROUNDS)]
        probe_us = [30 * core * self.random.lognormvariate(0, 0.005) for _ in wall_us]
        return Timing(wall_us, [us * on_cpu for us in wall_us], [0.0] * ROUNDS, {PROBE: probe_us})

    def run(self, time_us, processes=4, **state):
        time_us *= self.random.lognormvariate(0, self.shared)
        return [self.sample(time_us, **state) for _ in range(processes)]

    def pairs(self, *new_us):
        """Against old code of 1 ms. The last time repeats."""
        times_us = [*new_us, *new_us[-1:] * 12]
        return [Pair(self.sample(us), self.sample(1000), took_s=PAIR_S) for us in times_us]


def record(samples, **counts):
    work = Work({name: Count(value, value, value) for name, value in counts.items()})
    return Record(None, Conditions("cpu", 1), Environment(*[""] * 6), work, samples)


def judge(old, new, pairs=(), rules=None, **evidence):
    """A `Failure` among the samples or the pairs is what that process gave."""
    evidence = Evidence(
        test="t",
        record=record(new[:1]),
        baseline=None if old is None else record(old[:3]),
        missing="no baseline" if old is None else None,
        **{"old_side": "source" if pairs else None, **evidence},
    )
    rules, pairs = rules or Rules(), iter(pairs)
    while need := next_sample(evidence, rules):
        given = next(pairs) if need.take is Take.PAIR else new[need.number]
        if isinstance(given, Pair):
            given = replace(given, root=need.root, pid=need.number)
        field = {Pair: "pair", Timing: "alone"}.get(type(given), "failure")
        evidence = evidence.add(Sample(**{field: given}))
    result = (decision := decide(evidence, rules)).result
    if result.change_interval and result.tolerance and not (result.fails or rules.update):
        assert result.change_interval[0] <= result.tolerance  # or the pass would contradict it
    return decision


def verdict(*args, **keywords):
    return judge(*args, **keywords).result.verdict
