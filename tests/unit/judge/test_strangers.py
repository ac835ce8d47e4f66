"""Seeded simulations of a machine whose shared cache strangers crowd, and laps through pytest."""

import math
import random

import pytest
import scipy.stats
from test_statistics import Machine, judge, record

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.timing import CACHE_PROBES, Timing, revisited
from pytest_opprof.record.timing.probes import _aligned_pair

PROCESSES, ROUNDS = 9, 20


class Crowded:
    """Strangers come in spells. The step suffers by `power`, and by more that no probe sees."""

    def __init__(self, power=2.0, unseen=0.0):
        self.random = random.Random(1)
        self.power, self.unseen = power, unseen

    def sample(self, time_us, least=0.0, most=0.4):
        draw = self.random
        time_us *= draw.lognormvariate(0, 0.015)
        wall_us, probes_us = [], {name: [] for name in (*CACHE_PROBES, "dot", "exp", "python")}
        for number in range(ROUNDS):
            if number % 5 == 0:
                crowd = max(least, draw.uniform(-most / 4, most))
                suffering = crowd * (self.power + self.unseen * draw.expovariate(1))
            wall_us.append(time_us * draw.lognormvariate(suffering, 0.01))
            for name, column in probes_us.items():
                column.append(30 * draw.lognormvariate(crowd * (name in CACHE_PROBES), 0.01))
        return Timing(wall_us, wall_us, [0.0] * ROUNDS, probes_us)

    def run(self, time_us, laps=0, **state):
        samples = [self.sample(time_us, **state) for _ in range(PROCESSES)]
        for _ in range(laps):
            samples[1:] = [revisited(one, self.sample(time_us, **state)) for one in samples[1:]]
        return samples


def result(old, new, laps=0):
    evidence = Evidence(test="t", record=record(new), baseline=record(old), laps=laps)
    return decide(evidence, Rules(runs=PROCESSES, laps=laps, tests=60)).result


@pytest.mark.parametrize("power", [0.0, 1.0, 2.5])
@pytest.mark.parametrize(("slowdown", "expected"), [(0, "unchanged"), (0.25, "regressed")])
def test_each_step_is_corrected_by_as_much_as_it_suffers(power, slowdown, expected):
    machine = Crowded(power)
    seen = result(machine.run(1000), machine.run(1000 * (1 + slowdown), least=0.3))
    assert (seen.verdict, seen.change) == (expected, pytest.approx(slowdown, abs=0.04))


@pytest.mark.parametrize("laps", [0, 1])
def test_intervals_cover_while_strangers_come_and_go(laps):
    machine, trials, covered = Crowded(unseen=1), 100, 0
    for _ in range(trials):
        old, new = (
            machine.run(time_us, laps, most=machine.random.uniform(0.2, 0.8))
            for time_us in (1000, 1250)
        )
        low, high = result(old, new, laps).change_interval
        covered += low <= 0.25 <= high
    assert scipy.stats.binomtest(covered, trials, 0.9, alternative="less").pvalue > 0.05


def test_the_floor_decides_what_the_usual_step_cannot():
    machine = Crowded(unseen=4)
    old, new = (machine.run(time_us, 1, most=0.8) for time_us in (1000, 1250))
    assert (result(old, new).verdict, result(old, new, 1).verdict) == ("inconclusive", "regressed")


def test_a_slowdown_that_spares_the_fastest_steps_is_not_unchanged():
    machine = Crowded(power=0)
    old, new = machine.run(1000), machine.run(1000)
    for sample in new:
        sample.wall_us[3:] = [1.18 * time_us for time_us in sample.wall_us[3:]]
    assert result(old, new, 1).verdict == "inconclusive"


CALM, SLOW = 1, 2.2
SCATTER = {CALM: 0.02, SLOW: 0.19}  # of the probes, as recorded on a shared Xeon


def run_on_core(draw, time_us, slowness):
    """The step suffers more than the probes, whose own scatter hides how it follows them."""
    samples = []
    for _ in range(PROCESSES):
        states = [slowness[number * len(slowness) // ROUNDS] for number in range(ROUNDS)]
        wall_us = [time_us * state**1.2 * draw.lognormvariate(0, 0.02) for state in states]
        levels_us = [30 * state * draw.lognormvariate(0, SCATTER[state]) for state in states]
        probes_us = {
            name: [level_us * draw.lognormvariate(0, 0.02) for level_us in levels_us]
            for name in (*CACHE_PROBES, "dot", "exp", "python")
        }
        samples.append(Timing(wall_us, wall_us, [0.0] * ROUNDS, probes_us))
    return samples


@pytest.mark.parametrize("laps", [0, 1])
@pytest.mark.parametrize(
    ("was", "now", "slowdown", "right"),
    [
        ([CALM], [SLOW], 0, {"inconclusive", "unchanged"}),
        ([SLOW], [CALM], 0, {"inconclusive", "unchanged"}),
        ([SLOW], [CALM], 0.25, {"inconclusive", "regressed"}),
        ([CALM], [SLOW], 3, {"regressed"}),
        ([CALM, SLOW], [CALM], 0, {"unchanged"}),
        ([CALM, SLOW], [CALM], 0.25, {"regressed"}),
    ],
)
def test_sides_that_share_no_core_state_get_no_wrong_verdict(was, now, slowdown, right, laps):
    draw = random.Random(1)
    old, new = run_on_core(draw, 1000, was), run_on_core(draw, 1000 * (1 + slowdown), now)
    assert result(old, new, laps).verdict in right


def sharing_the_core(samples):
    """Half of the time goes to other processes, in a few long waits."""
    for sample in samples:
        wait_us = sum(sample.wall_us) / 4
        sample.delay_us = [wait_us * (number % 5 == 0) for number in range(ROUNDS)]
        sample.wall_us = [sum(pair) for pair in zip(sample.wall_us, sample.delay_us, strict=True)]
    return samples


@pytest.mark.parametrize(
    ("was_us", "now_us", "expected"),
    [(500, 850, "inconclusive"), (500, 1250, "regressed"), (50_000, 85_000, "regressed")],
)
def test_neighbours_on_the_core_may_explain_more_of_a_short_step(was_us, now_us, expected):
    machine = Crowded(power=0)
    seen = result(machine.run(was_us), sharing_the_core(machine.run(now_us)))
    assert seen.verdict == expected
    assert ("Other processes shared the core" in seen.reason) == (expected == "inconclusive")


def test_a_baseline_taken_beside_neighbours_hides_no_slowdown():
    machine = Crowded(power=0)
    # The neighbours added as much to the baseline as the code has added since.
    seen = result(sharing_the_core(machine.run(700)), machine.run(640))
    assert seen.verdict == "inconclusive"
    assert "shared the baseline's core; record it again" in seen.reason


def test_a_gain_that_a_faster_machine_may_explain_waives_no_work():
    machine = Machine(spread=0.01)
    old = machine.run(3500, core=2)
    seen = judge(old, machine.run(1000)).result
    assert seen.verdict == "inconclusive"
    assert "the machine was slower for the baseline" in seen.reason
    assert judge(old, machine.run(1000), update=True).store
    for time_us, expected in ((1000, "regressed"), (500, "improved")):
        now, before = record(machine.run(time_us), flops=2000), record(old, flops=1000)
        evidence = Evidence(test="t", record=now, baseline=before)
        assert decide(evidence, Rules()).result.verdict == expected


def test_a_crowded_cache_is_not_taken_for_a_tracer():
    machine = Crowded(power=0)
    assert result(machine.run(1000), machine.run(1000, least=math.log(5))).verdict != "unmeasured"


def test_a_second_visit_keeps_calm_and_slow_rounds_apart():
    def rounds(time_us, probe_us, **more):
        return Timing([time_us], [time_us], [0.0], {"dot": [probe_us]}, **more)

    whole = revisited(rounds(170, 50), rounds(100, 30, disturbed=rounds(180, 52)))
    assert (whole.wall_us, whole.disturbed.wall_us) == ([100], [170, 180])


def test_probes_start_at_the_same_place_in_a_page():
    places = {tuple(one.ctypes.data % 4096 for one in _aligned_pair(size)) for size in range(1, 99)}
    assert places == {(0, 2048)}


# TIMES gives the step's time in each run of the test, whichever process runs it, then the last.
SCRIPTED = """
    def test_step(opprof):
        with open("visits", "a+") as file:
            file.write("x")
            number = file.tell()
        time_us = float(os.environ["TIMES"].split()[:number][-1])
        assert time_us
        {}
"""


def visit(project, command, times, step="opprof(spend, time_us)"):
    project.write(SCRIPTED.format(step))
    visits = project.path / "visits"
    visits.unlink(missing_ok=True)
    return command(runs=3, TIMES=times), len(visits.read_text())


@pytest.mark.parametrize(
    ("times", "expected", "visits"),
    [
        ("1145 1145 1145 1000", "inconclusive", 5),
        ("1145", "regressed", 9),
        ("1500", "regressed", 3),
        ("1145 1145 1145 0", "inconclusive", 4),
    ],
)
def test_a_close_verdict_waits_for_laps_of_the_same_processes(project, times, expected, visits):
    assert visit(project, project.update, "1000")[1] == 3
    run, seen = visit(project, project.check, times)
    assert (run.only["verdict"], run.only["processes"], seen) == (expected, 3, visits)


def test_a_baseline_goes_round_until_its_processes_agree_on_their_best(project):
    run, visits = visit(project, project.update, "1000 1300 1300 1000")
    assert (run.only["stored"], visits) == (True, 5)


def test_a_speedup_stays_in_step_with_its_reference_over_laps(project):
    step = "opprof.speedup(lambda: spend(time_us), over=lambda: spend(2 * time_us))"
    run, visits = visit(project, project.update, "1000 1300 1300 1000", step)
    assert (run.only["speedup"], visits) == (pytest.approx(2, abs=0.01), 5)
