"""A stand-in for a CUDA card, loaded as a plugin. It proves our logic, not the device.

`kernel(us)` queues work that only `torch.cuda.synchronize` waits for, and appears in the profile
as a launch on the host and a kernel that starts after its step has ended.
"""

import types

import fake_time
import pytest
import torch
from torch.profiler import ProfilerActivity, record_function

from pytest_opprof.record import profiler
from pytest_opprof.record.devices.cuda import Cuda
from pytest_opprof.trace.model import Event, Kind, Lane

_queued_us = []


def kernel(time_us, lost=False):
    with record_function(f"fake launch {time_us} {int(lost)}"):
        _queued_us.append(time_us)


def synchronize(device=None):
    with record_function("fake sync"):
        fake_time.spend(sum(_queued_us))
        _queued_us.clear()


def add_device_rows(trace):
    stream = len(trace.lanes)
    trace.lanes.append(Lane("device 0", "stream 7", on_device=True))
    free_ns = max(event.end_ns for event in trace.events)
    for number, event in enumerate(list(trace.events), 1):
        if event.name == "fake sync":
            event.name, event.kind = "cudaDeviceSynchronize", Kind.LAUNCH
        elif event.name.startswith("fake launch"):
            time_us, lost = map(float, event.name.split()[2:])
            event.name, event.kind, event.correlation = "cudaLaunchKernel", Kind.LAUNCH, number
            if not lost:
                dur_ns = round(time_us * 1000)
                trace.events.append(Event("gemm", Kind.KERNEL, stream, free_ns, dur_ns, number))
                free_ns += dur_ns + 5000
    return trace


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    card = types.SimpleNamespace(name="Fake GPU", uuid="0a1b")
    for name, stand_in in {
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_properties": lambda device=None: card,
        "synchronize": synchronize,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)
    patch.setattr(Cuda, "activities", [ProfilerActivity.CPU])
    read_profile = profiler.read_profile
    patch.setattr(profiler, "read_profile", lambda one: add_device_rows(read_profile(one)))
