"""A seeded, noisy clock that moves only when a step calls `spend`.

Projects under test load it as a plugin, so their replicas and workers get it too.
"""

import gc
import os
import random

import pytest

from pytest_opprof.record.clock import Clock

now_ns = 0
_noise = random.Random(0)


def spend(time_us):
    global now_ns
    now_ns += round(time_us * 1000 * _noise.lognormvariate(0, 0.002))


def setting(name, default=1.0):
    """A number that the outer test chose for this run."""
    return float(os.environ.get(name, default))


def install(monkeypatch):
    _noise.seed(0)
    for name in ("wall_ns", "thread_ns", "process_ns"):
        monkeypatch.setattr(Clock, name, staticmethod(lambda: now_ns))
    monkeypatch.setattr(Clock, "delay_ns", lambda self: 0)


def pytest_configure(config):
    monkeypatch = pytest.MonkeyPatch()
    install(monkeypatch)
    config.add_cleanup(monkeypatch.undo)


def pytest_collection_finish():
    """Or each collection between two steps would go through all that this run has imported."""
    if gc.get_freeze_count() == 1_000_000:  # the outer tests' stand-in
        gc.freeze()
