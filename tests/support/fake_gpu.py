"""A stand-in for a device that torch.profiler traces. It proves our logic, not the device.

`kernel(us)` queues work that only `synchronize` waits for, and appears in the profile as a launch
on the host and a kernel that starts after its step has ended. FAKE_DEVICE names the type.
"""

import os
import types
from pathlib import Path

import fake_time
import torch
from torch.profiler import ProfilerActivity, record_function

from pytest_opprof.analysis.work.steps import split_steps
from pytest_opprof.record.devices import base
from pytest_opprof.record.devices.accelerator import Accelerator
from pytest_opprof.trace.model import Event, Kind, Lane
from pytest_opprof.trace.readers import read_trace

card = types.SimpleNamespace(name="Fake GPU", uuid="0a1b", mhz=1900, profiles=0, flushes=0)
_queued_us = []


def kernel(time_us, lost=False):
    with record_function(f"fake launch {time_us} {int(lost)}"):
        _queued_us.append(time_us)


def recorded_kernels_us(path):
    """Of the first step of a real trace."""
    step = split_steps(read_trace(Path(path)))[0]
    return [event.dur_ns / 1000 for event in step.device if event.kind is Kind.KERNEL]


def synchronize(device=None):
    with record_function("fake sync"):
        fake_time.spend(sum(_queued_us))
        _queued_us.clear()


def flush_cache(self):
    card.flushes += 1
    kernel(5000)


def add_device_rows(trace):
    card.profiles += 1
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


def install_module(patch, device_type):
    import torch._inductor

    card.mhz, card.profiles, card.flushes = 1900, 0, 0
    if not hasattr(torch, device_type):
        patch.setattr(torch, device_type, types.SimpleNamespace(), raising=False)
    for name, stand_in in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_properties": lambda device=None: card,
        "clock_rate": lambda device=None: card.mhz,
        "synchronize": (lambda: synchronize()) if device_type == "hpu" else synchronize,
    }.items():
        patch.setattr(getattr(torch, device_type), name, stand_in, raising=False)


def install(patch):
    device_type = os.environ.get("FAKE_DEVICE", "cuda")
    if device_type == "mps":
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.mps, "current_allocated_memory", lambda: 4096)
        patch.setattr(torch.mps, "synchronize", synchronize)
        return
    install_module(patch, device_type)
    if device_type == "npu":
        import fake_npu

        fake_npu.install(patch)
        return
    patch.setattr(Accelerator, "activities", [ProfilerActivity.CPU])
    patch.setattr(Accelerator, "flush_cache", flush_cache)
    read_profile = base.read_profile
    patch.setattr(base, "read_profile", lambda one: add_device_rows(read_profile(one)))
