"""Seeded simulations of the judge: no clock, no process."""

import math
import random
import statistics

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.statistics import Noise, Score, difference
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.timing import Timing
from pytest_opprof.model.work import Count, Work

PROBES = ("add", "dot", "exp", "python")
ROUNDS = 12


class Machine:
    """Processes differ by `spread`, whole runs by `shared`, and rounds by `jitter`."""

    def __init__(self, spread=0.03, shared=0.0, jitter=0.02):
        self.random = random.Random(1)
        self.spread, self.shared, self.jitter = spread, shared, jitter

    def sample(self, time_us, core=1.0, on_cpu=1.0):
        time_us *= self.random.lognormvariate(0, self.spread)
        wall_us = [time_us * self.random.lognormvariate(0, self.jitter) for _ in range(ROUNDS)]
        probes_us = {
            name: [30 * core * self.random.lognormvariate(0, 0.01) for _ in wall_us]
            for name in PROBES
        }
        return Timing(wall_us, [us * on_cpu for us in wall_us], [0.0] * ROUNDS, probes_us)

    def run(self, time_us, **state):
        time_us *= self.random.lognormvariate(0, self.shared)
        return [self.sample(time_us, **state) for _ in range(5)]


def record(samples, **counts):
    work = Work({name: Count(value, value, value) for name, value in counts.items()})
    return Record(None, Conditions("cpu", 1), Environment(*[""] * 6), work, samples)


def judge(old, new, allocated_bytes=0, **rules):
    """The plugin's loop: a further process for as long as the judge wants one."""
    ours, theirs = (record(side, allocated_bytes=allocated_bytes) for side in ([], old))
    evidence = Evidence(test="t", record=ours, baseline=old and theirs)
    for sample in new:
        evidence.record.samples.append(sample)
        decision = decide(evidence, Rules(**rules))
        if not decision.wants_process:
            return decision
    raise AssertionError("the judge wanted more processes than allowed")


def verdict(old, new, **rules):
    return judge(old, new, **rules).result.verdict


@pytest.mark.parametrize("slowdown", [1.0, 1.25])
@pytest.mark.parametrize(("spread", "shared"), [(0.01, 0), (0.025, 0.02), (0.06, 0.02), (0.15, 0)])
def test_stored_intervals_cover_as_often_as_they_claim(spread, shared, slowdown):
    machine, trials = Machine(spread, shared / math.sqrt(2)), 250
    results = (judge(machine.run(1000), machine.run(1000 * slowdown)).result for _ in range(trials))
    covered = sum(r.change_interval[0] <= slowdown - 1 <= r.change_interval[1] for r in results)
    assert scipy.stats.binomtest(covered, trials, 0.9, alternative="less").pvalue > 0.05


@pytest.mark.parametrize("spread", [0.005, 0.01, 0.03])
def test_paired_intervals_cover_as_often_as_they_claim(spread):
    machine, trials, covered = Machine(spread), 250, 0
    for _ in range(trials):
        ours, theirs = record([machine.sample(1100)]), record([])
        evidence = Evidence(test="t", record=ours, baseline=theirs, paired=True)
        while not theirs.samples or decide(evidence, Rules()).wants_process:
            ours.samples.append(machine.sample(1100))
            theirs.samples.append(machine.sample(1000))
        low, high = decide(evidence, Rules()).result.change_interval
        covered += low <= 0.1 <= high
    assert scipy.stats.binomtest(covered, trials, 0.9, alternative="less").pvalue > 0.05


def test_false_alarms_are_controlled_over_a_run_of_200_tests():
    """Field case. At 1% a test, 87% of these runs would be red."""
    machine = Machine(spread=0.06, shared=0.02)
    red_runs = sum(
        any(
            verdict(machine.run(1000), machine.run(1000), tests=200) == "regressed"
            for _ in range(200)
        )
        for _ in range(4)
    )
    assert red_runs == 0


def test_half_again_with_a_huge_spread_is_never_unchanged():
    """Field case."""
    for machine in (Machine(spread=0.4), Machine(jitter=1.0)):
        seen = [verdict(machine.run(1000), machine.run(1500)) for _ in range(100)]
        # An interval may miss 5% of the time, but only by a fluke will it miss by this much.
        assert seen.count("unchanged") <= 2
    steady, wild = (
        Machine().run(1000),
        [Machine().sample(us) for us in (1500, 700, 3200, 900, 2500)],
    )
    assert verdict(steady, wild) == "inconclusive"


@pytest.mark.parametrize(
    ("time_us", "core", "expected"),
    [(1500, 1.5, "not regressed"), (2250, 1.5, "regressed"), (1000, 1 / 1.5, "regressed")],
)
def test_a_slow_or_fast_core_is_corrected_for(time_us, core, expected):
    machine = Machine(spread=0.01)
    result = judge(machine.run(1000), machine.run(time_us, core=core)).result
    assert (result.verdict == "regressed") == (expected == "regressed")
    assert result.change == pytest.approx(time_us / core / 1000 - 1, abs=0.05)
    assert "at equal machine speed" in result.reason


@pytest.mark.parametrize("core", [1.5, 1 / 1.5])
def test_sleeps_and_spins_are_not_corrected(core):
    sleep, spin = Machine(spread=0.01), Machine(spread=0.0005, jitter=0.001)
    assert (
        verdict(sleep.run(2000, on_cpu=0.01), sleep.run(2000, on_cpu=0.01, core=core))
        == "unchanged"
    )
    assert verdict(spin.run(2000), spin.run(2000, core=core)) == "unchanged"


def test_a_suspect_on_a_slow_core_waits_for_later_processes():
    machine = Machine(spread=0.005)
    old = machine.run(1000)
    harder_hit = [machine.sample(1700, core=1.3) for _ in range(3)]
    later = [machine.sample(1000) for _ in range(6)]
    assert verdict(old, harder_hit + later, runs=9) != "regressed"
    assert judge(old, machine.run(1300), runs=9).result.processes == 3


@pytest.mark.parametrize(("time_us", "expected"), [(1115, "inconclusive"), (1160, "regressed")])
def test_a_change_at_the_edge_of_the_tolerance_may_be_the_machines_drift(time_us, expected):
    machine = Machine(spread=0.001, jitter=0.01)
    old, new = ([machine.sample(us) for _ in range(9)] for us in (1000, time_us))
    assert verdict(old, new, runs=9) == expected


def test_a_budget_is_about_uncorrected_time():
    machine = Machine(spread=0.01)
    old, new = machine.run(1000), machine.run(1500, core=1.5)
    assert verdict(old, new, budgets={"budget_us": 1200}) == "over_budget"


def test_probes_that_disagree_give_unmeasured():
    machine = Machine()
    new = machine.run(1500)
    new[0].probes_us["python"] = [150.0] * ROUNDS
    assert verdict(machine.run(1000), new) == "unmeasured"
    more_work = Evidence(
        test="t", record=record(new[:1], syncs=1), baseline=record(machine.run(1000), syncs=0)
    )
    assert decide(more_work, Rules()).result.verdict == "regressed"


@pytest.mark.parametrize(("slowdown", "expected"), [(1, "unchanged"), (1.25, "regressed")])
def test_a_core_that_is_never_calm_is_compared_with_the_baselines_slow_rounds(slowdown, expected):
    machine = Machine(spread=0.01)
    old = machine.run(1000)
    for sample in old:
        sample.disturbed = machine.sample(2100, core=1.7)
    result = judge(old, machine.run(2100 * slowdown, core=1.7)).result
    assert (result.verdict, result.change) == (expected, pytest.approx(slowdown - 1, abs=0.03))


@pytest.mark.parametrize(("allocated_bytes", "fails"), [(10_000_000, False), (1000, True)])
def test_slower_memory_excuses_only_a_step_that_streams_it(allocated_bytes, fails):
    machine = Machine(spread=0.01)
    old, new = machine.run(1000), machine.run(1300)
    for before, now in zip(old, new, strict=True):
        before.memory_bytes_per_us, now.memory_bytes_per_us = 13_000, 10_000
    assert judge(old, new, allocated_bytes).result.fails == fails


def test_waiting_for_a_core_is_taken_out_unless_the_step_ran_on_meanwhile():
    machine = Machine(spread=0.002, jitter=0.002)
    old, compute, spin = (machine.run(100_000) for _ in range(3))
    for sample in compute:
        sample.delay_us = [machine.random.uniform(50_000, 150_000) for _ in range(ROUNDS)]
        sample.wall_us = [sum(pair) for pair in zip(sample.wall_us, sample.delay_us, strict=True)]
    for sample in spin:
        sample.delay_us = [machine.random.uniform(40_000, 70_000) for _ in range(ROUNDS)]
    assert (verdict(old, compute), verdict(old, spin)) == ("unchanged", "inconclusive")
    assert judge(None, compute, update=True).store
    assert not judge(None, spin, update=True).store


def test_a_spin_cut_into_equal_time_slices_is_neither_improved_nor_stored():
    """It loses one slice of 4 ms and ends on time, or loses two and ends late."""
    machine = Machine(spread=0, jitter=0.0003)
    old, compute, spin = machine.run(10_000), Machine(0.01).run(6000), machine.run(10_000)
    for sample in (*spin, *compute):
        slices = [1 + (number % 3 == 0) for number in range(ROUNDS)]
        sample.delay_us = [4000 * count + machine.random.gauss(0, 20) for count in slices]
    for sample in spin:
        sample.wall_us[::3] = [machine.random.uniform(13_500, 14_000) for _ in range(0, ROUNDS, 3)]
    for sample in compute:
        sample.wall_us = [sum(pair) for pair in zip(sample.wall_us, sample.delay_us, strict=True)]
    assert (verdict(old, spin), verdict(old, compute)) == ("inconclusive", "improved")
    assert [judge(None, one, update=True).store for one in (spin, compute)] == [False, True]


scores = st.lists(st.floats(-5, 15).map(Score), min_size=2, max_size=8)


@given(scores, scores)
def test_no_interval_is_narrower_than_students(new, old):
    low, high = difference(new, old, Noise(prior=0.02, weight=5, shared=0.0)).interval
    freedom = len(new) + len(old) - 2
    squares = sum(statistics.variance(s.value for s in g) * (len(g) - 1) for g in (new, old))
    error = math.sqrt(squares / freedom * (1 / len(new) + 1 / len(old)))
    assert high - low >= 2 * scipy.stats.t.ppf(0.95, freedom) * error - 1e-9
