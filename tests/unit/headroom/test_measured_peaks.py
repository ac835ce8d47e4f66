"""When peaks are measured, kept and measured again."""

import json
from types import SimpleNamespace

import pytest
import torch

from pytest_opprof.headroom import measured_peaks
from pytest_opprof.headroom.finder import HeadroomFinder
from pytest_opprof.judge.result import Result
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.work import Work
from pytest_opprof.record.clock import Clock
from pytest_opprof.run.measured import Measured
from pytest_opprof.traces.events import Event, Inputs, Kind, Lane, Trace
from pytest_opprof.traces.packing import pack


class Cache(dict):
    def set(self, key, value):
        self[key] = json.loads(json.dumps(value))


class Machine:
    def __init__(self):
        self.flops_per_s, self.speed, self.busy = 1e12, 1.0, False
        self.measured, self.cache = [], Cache()

    def measure_peaks(self, device, threads, dtypes, *, bandwidth):
        self.measured.append((threads, dtypes, bandwidth))
        rates = dict.fromkeys(dtypes, self.flops_per_s * self.speed)
        return measured_peaks.MeasuredPeaks(
            rates, {1: 1e13} if bandwidth else {}, self.speed, self.busy
        )

    def run(self, dtype="float", threads=1, wall_us=100, verdict="new"):
        """A new run of pytest, whose step is a product of 2 MFLOP."""
        inputs = Inputs([[100, 100]] * 2, [dtype] * 2, [None] * 2)
        product = Event("aten::mm", Kind.OP, 0, 0, 100_000, inputs=inputs)
        trace = Trace([Lane("host", "1")], [Event("step", Kind.STEP, 0, 0, 100_000), product])
        record = Record(None, Conditions("cpu", threads), Environment(*"abcdef"), Work({}))
        finder = HeadroomFinder(SimpleNamespace(cache=self.cache), lambda phase: None)
        result = Result(test="test", verdict=verdict, wall_us=wall_us)
        return finder.find(Measured(record, trace=pack(trace)), result)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(measured_peaks, "measure_peaks", machine.measure_peaks)
    monkeypatch.setattr(measured_peaks, "cpu_speed", lambda threads: machine.speed)
    monkeypatch.setattr(measured_peaks, "machine_is_busy", lambda: machine.busy)
    return machine


def test_peaks_are_measured_once_for_each_dtype_and_thread_count(machine):
    for dtype, threads in [("float", 1), ("double", 1), ("float", 2)] * 2:
        assert machine.run(dtype, threads).limit_us == pytest.approx(2)
    assert machine.measured == [
        (1, ["float32"], True),
        (1, ["float64"], False),
        (2, ["float32"], True),
    ]


def test_peaks_from_a_busy_machine_say_so_until_it_is_quiet(machine):
    machine.busy, machine.flops_per_s = True, 5e11
    for _ in range(2):
        assert "the machine was busy" in machine.run().notes[0]
    assert len(machine.measured) == 1
    machine.busy, machine.flops_per_s = False, 1e12
    found = machine.run()
    assert (found.limit_us, found.notes) == (pytest.approx(2), [])


def test_peaks_that_a_busy_machine_has_spoilt_give_no_figure(machine):
    machine.busy, machine.flops_per_s = True, 1e8
    found = machine.run()
    assert found.fraction is None
    assert "too busy" in found.notes[0]


def test_a_core_that_changes_speed_neither_hides_a_gain_nor_invents_one(machine):
    limits_us = []
    for speed in (0.5, 1.0, 0.5):
        machine.speed = speed
        limits_us.append(machine.run().limit_us)
    assert limits_us == pytest.approx([4, 2, 4])
    assert len(machine.measured) == 2
    # The core slowed down only after this step.
    assert machine.run(wall_us=2.5).fraction == pytest.approx(0.8)


def test_a_step_that_beats_the_peaks_has_them_measured_again_but_not_for_ever(machine):
    machine.flops_per_s = 1e9
    for _ in range(4):
        found = machine.run()
        machine.flops_per_s /= 2
    assert len(machine.measured) == 3
    assert (found.fraction, found.uncapped_fraction) == pytest.approx((1, 20))
    assert "the peaks are too low" in found.notes[0]


def test_a_damaged_cache_or_none_is_no_obstacle(machine):
    machine.run()
    (stored,) = machine.cache.values()
    stored["flops_per_s"]["float32"] = 0
    assert machine.run().limit_us == pytest.approx(2)
    machine.cache = None
    assert machine.run().limit_us == pytest.approx(2)


def test_a_test_that_failed_early_is_not_told_to_leave_out_a_flag(machine):
    assert machine.run(wall_us=None, verdict="unmeasured") is None


def test_what_goes_wrong_becomes_a_note(machine):
    assert "it was not timed" in machine.run(wall_us=None).notes[0]
    machine.flops_per_s = None
    found = machine.run()
    assert found.fraction is None
    assert "raised TypeError" in found.notes[0]


def test_measuring_takes_the_best_trial_less_waiting_and_leaves_torch_as_it_was(monkeypatch):
    now, product = {"ns": 0, "waited_ns": 0, "products": 0}, torch.mm

    def slow_product(left, right, out):
        """1 GFLOP/s at best. Two in three are slower, and each waits 1 ms for a core."""
        now["products"] += 1
        now["ns"] += 2 * len(left) ** 3 * (2 if now["products"] % 3 else 1) + 1_000_000
        now["waited_ns"] += 1_000_000
        return product(left, right, out=out)

    monkeypatch.setattr(torch, "mm", slow_product)
    monkeypatch.setattr(Clock, "wall_ns", staticmethod(lambda: now["ns"]))
    monkeypatch.setattr(Clock, "delay_ns", lambda self: now["waited_ns"])
    before = torch.get_rng_state(), torch.get_num_threads()
    found = measured_peaks.measure_peaks("cpu", 1, ["float32", "bfloat16"], bandwidth=False)
    assert found.flops_per_s == pytest.approx({"float32": 1e9, "bfloat16": 1e9})
    assert found.speed == pytest.approx(1e9)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == torch.get_num_threads()
