"""Seeded simulations of the rule for pairs."""

import pytest
import scipy.stats
from machines import Machine, judge

from pytest_opprof.judge.evidence import Failure, Rules

STEADY = Machine(spread=0, jitter=0.005)


def result(pairs, **keywords):
    return judge([], [pairs[0].new], pairs, **keywords).result


# Right at the tolerance, stopping at a clear answer picks the flukes. The method's page says so.
@pytest.mark.parametrize(("time_us", "claim"), [(1000, 0.9), (1100, 0.7), (1250, 0.9)])
@pytest.mark.parametrize("spread", [0.005, 0.02])
def test_intervals_cover_as_often_as_they_claim(spread, time_us, claim):
    machine, trials = Machine(spread), 150
    intervals = (result(machine.pairs(time_us)).change_interval for _ in range(trials))
    covered = sum(low <= time_us / 1000 - 1 <= high for low, high in intervals)
    assert scipy.stats.binomtest(covered, trials, claim, alternative="less").pvalue > 0.05


@pytest.mark.parametrize(
    ("times_us", "expected", "pairs"),
    [
        ([1000], "unchanged", 1),
        ([1300, 1000], "unchanged", 2),
        ([1070], "unchanged", 3),
        ([1099], "inconclusive", 12),
        ([1125], "regressed", 5),
        ([1250], "regressed", 4),
        ([1150, 1150, 1000], "unchanged", 6),
        ([700], "improved", 4),
    ],
)
def test_pairs_are_taken_until_the_answer_is_clear(times_us, expected, pairs):
    found = result(Machine(spread=0, jitter=0.005).pairs(*times_us))
    assert (found.verdict, found.processes) == (expected, 1 + pairs)
    assert len(found.samples_us) == max(1, pairs - 1)
    assert found.change == pytest.approx(found.time_us / found.baseline_us - 1)


@pytest.mark.parametrize(("time_us", "expected"), [(1000, "unchanged"), (1030, "regressed")])
def test_no_assumed_noise_hides_a_small_change_on_a_steady_machine(time_us, expected):
    rules = Rules(tolerances={"time_us": 0.01})
    assert result(STEADY.pairs(time_us), rules=rules).verdict == expected


def test_what_only_one_root_shows_does_not_fail():
    pairs = STEADY.pairs(1050, *[1050, 1008] * 6)
    assert not result(pairs, rules=Rules(tolerances={"time_us": 0.01})).fails


def test_the_printed_interval_gives_the_verdict():
    machine = Machine(spread=0.04, jitter=0.1)
    for time_us in range(800, 1300, 5):
        found = result(machine.pairs(time_us))
        low, high = found.change_interval
        assert (found.verdict == "regressed") == (low > 0.1)
        assert (found.verdict in ("unchanged", "improved")) == (high <= 0.1)


def test_a_paired_run_has_half_the_tolerance():
    verdicts = [result(STEADY.pairs(1070), old_side=side).verdict for side in ("source", "ref")]
    assert verdicts == ["unchanged", "regressed"]


@pytest.mark.parametrize(("time_us", "expected"), [(1500, "not_compared"), (3000, "regressed")])
def test_a_pair_that_nothing_confirms(time_us, expected):
    found = result([STEADY.pairs(time_us)[0], Failure("old side", "it hung")])
    assert (found.verdict, found.reason.endswith("unconfirmed: it hung")) == (expected, True)


def test_an_interval_that_is_wholly_past_the_tolerance_fails_however_wide():
    found = result(STEADY.pairs(2000, 1100, 3500, 1200, 3200, 1500))
    assert (found.verdict, found.change_interval[0] > 0.1) == ("regressed", True)


def test_both_sides_being_far_slower_than_their_stored_time_is_no_pass():
    pairs = STEADY.pairs(1000)
    assert judge(STEADY.run(300), [pairs[0].new], pairs).result.verdict == "not_compared"


def test_a_regression_stands_although_the_machine_has_slowed_both_sides():
    pairs = STEADY.pairs(1500)
    assert judge(STEADY.run(300), [pairs[0].new], pairs).result.verdict == "regressed"


def test_a_budget_is_held_to_the_time_that_the_result_shows():
    found = result(STEADY.pairs(1000), rules=Rules(budgets={"budget_us": 500}))
    assert (found.verdict, found.time_us) == ("over_budget", pytest.approx(1000, rel=0.01))


@pytest.mark.parametrize(("waiting", "expected"), [(0, "not_compared"), (0.5, "inconclusive")])
@pytest.mark.parametrize("in_pairs", [False, True])
def test_two_slow_sides_fail_unless_other_programs_took_the_core(in_pairs, waiting, expected):
    first, pairs = STEADY.sample(1000), STEADY.pairs(1000)
    for sample in [pair.new for pair in pairs] if in_pairs else [first]:
        sample.delay_us[0] = 12_000 * waiting  # in one round, as a time slice comes
        sample.wall_us[0] += sample.delay_us[0]
    found = judge(STEADY.run(250), [first], pairs).result
    assert (found.verdict, found.fails) == (expected, not waiting)
