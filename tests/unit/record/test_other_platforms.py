"""What only another system or card would show, with the one call that differs replaced."""

import types
from pathlib import Path

import pytest
import torch

from pytest_opprof.headroom.published_peaks import published_peaks
from pytest_opprof.oldcode.checkout import supply_checkout
from pytest_opprof.oldcode.unpacking import SharedFiles
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import find_device
from pytest_opprof.record.devices.base import beyond_the_cache_bytes
from pytest_opprof.record.schedule import UncountedWork
from pytest_opprof.record.torch_private.dynamo import add_up


def test_a_shared_path_reaches_the_old_side_without_symbolic_links(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    root, old = tmp_path / "new/project", tmp_path / "old/project"
    (root / "data").mkdir(parents=True), old.mkdir(parents=True)
    (root / "data/labels.csv").write_text("1")
    supply_checkout(root, old, [], [root / "data"], {}, SharedFiles())
    assert (old / "data/labels.csv").read_text() == "1"


def test_a_cpu_clock_that_ticks_is_not_taken_for_other_threads(monkeypatch):
    ticks_ns = iter([0, 15_600_000])
    monkeypatch.setattr(Clock, "process_ns", staticmethod(lambda: next(ticks_ns)))
    monkeypatch.setattr(Clock, "other_threads_ns", staticmethod(lambda: 0))
    work = UncountedWork()
    work.step_begins(), work.step_ends()
    assert not work.threads_were_busy


def test_tuning_and_capturing_at_the_first_run_are_compile_time():
    compiling = types.SimpleNamespace(dynamo_cumulative_compile_time_us=100)
    running = types.SimpleNamespace(
        runtime_triton_autotune_time_us=20, runtime_cudagraphify_time_us=3
    )
    assert add_up([compiling, running]).total_us == 123


def test_the_measured_device_is_made_current(monkeypatch):
    module = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        device=lambda index: f"on {index}",
    )
    monkeypatch.setattr(torch, "cuda", module)
    assert find_device("cuda:1").made_current() == "on 1"


def test_a_flush_exceeds_the_cache_of_amds_cards(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert beyond_the_cache_bytes() > 256 << 20


def test_a_b200s_float32_peak_follows_from_its_cores():
    cores, lanes, clock_hz = 148, 128, 1.98e9
    peak = published_peaks("NVIDIA B200").flops_per_s["float32"]
    assert peak == pytest.approx(2 * cores * lanes * clock_hz, rel=0.01)
