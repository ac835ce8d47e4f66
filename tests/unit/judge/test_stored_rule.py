"""Seeded simulations of the rule for stored samples."""

import math

import pytest
import scipy.stats
from machines import ROUNDS, Machine, judge, verdict

from pytest_opprof.judge.evidence import Failure, Rules


def stored_samples(samples):
    return len(judge(None, samples, rules=Rules(update=True)).store.samples)


@pytest.mark.parametrize("slowdown", [1.0, 1.6])
@pytest.mark.parametrize(("spread", "shared"), [(0.005, 0), (0.025, 0.01), (0.06, 0.02)])
def test_intervals_cover_as_often_as_they_claim(spread, shared, slowdown):
    machine, trials = Machine(spread, shared / math.sqrt(2)), 150
    results = (judge(machine.run(1000), machine.run(1000 * slowdown)).result for _ in range(trials))
    covered = sum(r.change_interval[0] <= slowdown - 1 <= r.change_interval[1] for r in results)
    assert scipy.stats.binomtest(covered, trials, 0.9, alternative="less").pvalue > 0.05


def test_false_alarms_are_controlled_over_a_run_of_200_tests():
    """Field case. At 1% a test, 87% of these runs would be red."""
    machine, rules = Machine(spread=0.06, shared=0.02), Rules(tests=200)
    assert "regressed" not in {
        verdict(machine.run(1000), machine.run(1000), rules=rules) for _ in range(600)
    }


def test_half_again_with_a_huge_spread_is_never_unchanged():
    """Field case."""
    for machine in (Machine(spread=0.4), Machine(jitter=1.0)):
        seen = [verdict(machine.run(1000), machine.run(1500)) for _ in range(100)]
        # An interval may miss 5% of the time, but only by a fluke will it miss by this much.
        assert seen.count("unchanged") <= 5


def exactly(*times_us, **state):
    machine = Machine(spread=0, jitter=0.01)
    return [machine.sample(time_us, **state) for time_us in times_us]


NOISY = exactly(950, 1000, 1050)


@pytest.mark.parametrize(
    ("new", "same_code", "expected", "processes"),
    [
        (exactly(1050), False, "unchanged", 1),
        (exactly(1600, 1000), False, "unchanged", 2),
        (exactly(1200, 1200, 1300, 1200), False, "regressed", 4),
        (exactly(1200, 1200, 1300, 1130), False, "inconclusive", 4),
        (exactly(1200), True, "inconclusive", 1),
        (exactly(1300, 1300, 1400, 1300), True, "regressed", 4),
        (exactly(1500, core=1.5), False, "inconclusive", 1),
        (exactly(*[2200] * 4, core=1.5), False, "regressed", 4),
        (exactly(*[700] * 4), False, "improved", 4),
        (exactly(700, core=0.7), False, "unchanged", 1),
    ],
)
def test_three_further_processes_must_agree_by_both_estimates(new, same_code, expected, processes):
    result = judge(NOISY, new, same_code=same_code).result
    assert (result.verdict, result.processes) == (expected, processes)
    assert result.change == pytest.approx(result.time_us / result.baseline_us - 1)


def test_a_slowdown_that_spares_the_fastest_rounds_may_be_the_machines():
    new = exactly(*[1500] * 4)
    for sample in new:
        sample.wall_us[:3] = [1000.0] * 3
    assert verdict(NOISY, new) == "inconclusive"


@pytest.mark.parametrize(("time_us", "expected"), [(1050, "unchanged"), (1140, "regressed")])
def test_processes_that_agree_closely_decide_at_the_tolerance(time_us, expected):
    assert verdict(exactly(1000, 1000, 1000), exactly(*[time_us] * 4), same_code=True) == expected


def test_a_slow_core_excuses_neither_a_sleep_nor_a_spin():
    sleep, spin = Machine(spread=0.01), Machine(spread=0.0002, jitter=0.0005)
    assert (
        verdict(sleep.run(2000, on_cpu=0.01), sleep.run(3000, on_cpu=0.01, core=1.5)) == "regressed"
    )
    assert verdict(spin.run(2000), spin.run(3000, core=1.5)) == "regressed"


def test_a_budget_is_about_real_time():
    machine, rules = Machine(spread=0.01), Rules(budgets={"budget_us": 1200})
    assert verdict(machine.run(1000), machine.run(1500, core=1.5), rules=rules) == "over_budget"


@pytest.mark.parametrize(("time_us", "expected"), [(2000, "not_compared"), (4000, "regressed")])
def test_without_confirmation_only_what_is_far_past_noise_is_regressed(time_us, expected):
    new = [*exactly(time_us), Failure("this side", "a replica hung")]
    budgeted = judge(None, new, rules=Rules(budgets={"budget_us": 1000}))
    results = judge(NOISY, new).result, budgeted.result
    assert [one.verdict for one in results] == [expected, "over_budget"]
    assert all(one.fails and "unconfirmed: a replica hung" in one.reason for one in results)


def test_waiting_for_a_core_is_taken_out_unless_the_step_ran_on_meanwhile():
    machine = Machine(spread=0.002, jitter=0.002)
    old, compute, spin = (machine.run(100_000) for _ in range(3))
    for sample in compute:
        sample.delay_us = [machine.random.uniform(50_000, 150_000) for _ in range(ROUNDS)]
        sample.wall_us = [sum(pair) for pair in zip(sample.wall_us, sample.delay_us, strict=True)]
    for sample in spin:
        sample.delay_us = [machine.random.uniform(40_000, 70_000) for _ in range(ROUNDS)]
    assert (verdict(old, compute), verdict(old, spin)) == ("unchanged", "inconclusive")
    assert [stored_samples(one) for one in (compute, spin)] == [3, 0]


def test_a_spin_cut_into_equal_time_slices_is_not_improved_and_only_its_work_is_stored():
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
    assert [stored_samples(one) for one in (spin, compute)] == [0, 3]


@pytest.mark.parametrize(("same_code", "expected"), [(True, "inconclusive"), (False, "regressed")])
def test_code_that_has_not_changed_does_not_fail_on_a_busy_machine(same_code, expected):
    new = exactly(4000, 4000, 4000, 4000)
    for sample in new:
        sample.wall_us[0] += 24_000
        sample.delay_us[0] = 24_000
    assert verdict(NOISY, new, same_code=same_code) == expected
