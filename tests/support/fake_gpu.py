"""A stand-in for a device that torch.profiler traces. It proves our logic, not the device.

`kernel(us)` queues work that only `synchronize` waits for, and appears in the profile as a launch
on the host and a kernel that starts after its step has ended. FAKE_DEVICE names the type.

As reported of real devices: a process whose first profile leaves the device out never traces it,
and its nth profile loses its first n kernels. FAULT adds one more trouble.
"""

import contextlib
import os
import sys
import types
import weakref
from pathlib import Path

import fake_time
import psutil
import pytest
import torch
from torch.profiler import ProfilerActivity, record_function

from pytest_opprof.count.steps import split_steps
from pytest_opprof.record.devices import base
from pytest_opprof.record.devices.accelerator import Accelerator
from pytest_opprof.traces.events import Event, Kind, Lane
from pytest_opprof.traces.readers import read_trace

card = types.SimpleNamespace(name="Fake GPU", uuid="0a1b")
_queued_us = []
_CPU = ProfilerActivity.CPU


def kernel(time_us, lost=False, call="cudaLaunchKernel", name="gemm"):
    """A `call` of "none" is one that the profiler leaves out."""
    if card.capture is not None:
        return card.capture.append(time_us)
    card.launches += 1
    lost = lost or card.launches <= card.sessions or os.environ.get("FAULT") == "loses kernels"
    with record_function(f"fake launch {time_us} {int(lost)} {name} {call}"):
        _queued_us.append(time_us)


class Memory:
    """Bytes on a card of 100, which all processes share through the folder that CARD names."""

    def __init__(self, size_bytes):
        if size_bytes > memory_info()[0]:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more")
        path = Path(os.environ["CARD"], f"{os.getpid()}-{id(self)}")
        path.write_bytes(bytes(size_bytes))
        weakref.finalize(self, path.unlink, missing_ok=True)


def _held_bytes(is_owner):
    blocks = Path(os.environ["CARD"]).iterdir() if "CARD" in os.environ else ()
    return sum(path.stat().st_size for path in blocks if is_owner(int(path.name.split("-")[0])))


def memory_info(device=None):
    return 100 - _held_bytes(psutil.pid_exists), 100


def runtime_call(name):
    with record_function(f"fake call {name}"):
        pass


def recorded_kernels_us(path):
    """Of the first step of a real trace."""
    step = split_steps(read_trace(Path(path)))[0]
    return [event.dur_ns / 1000 for event in step.device if event.kind is Kind.KERNEL]


def synchronize(device=None):
    if os.environ.get("FAULT") == "exclusive" and sys.argv[0].endswith("replicas/main.py"):
        raise RuntimeError(
            os.environ.get("ERROR", "CUDA-capable device(s) is/are busy or unavailable")
        )
    card.initialised = True
    with record_function("fake call cudaDeviceSynchronize"):
        fake_time.spend(sum(_queued_us))
        _queued_us.clear()


def flush_cache(self):
    card.flushes += 1
    kernel(5000)


def add_device_rows(trace):
    card.profiles += 1
    stream, number = len(trace.lanes), 0
    trace.lanes.append(Lane("device 0", "stream 7", on_device=True))
    free_ns = max(event.end_ns for event in trace.events)
    fakes = sorted(
        (e for e in trace.events if e.name.startswith("fake ")), key=lambda e: e.start_ns
    )
    trace.events = [event for event in trace.events if not event.name.startswith("fake ")]
    for event in fakes if card.traced else ():
        _, what, *details = event.name.split()
        number += what != "node"
        event.name, event.kind, event.correlation = details[-1], Kind.LAUNCH, number
        trace.events += [event] if event.name != "none" else []
        if what != "call" and not int(details[1]):
            dur_ns = round(float(details[0]) * 1000)
            trace.events.append(Event(details[2], Kind.KERNEL, stream, free_ns, dur_ns, number))
            free_ns += dur_ns + 5000
    for block in trace.allocations if card.has_tensors else ():
        block.on_device = True
    return trace


class OnCard(torch.Tensor):
    """Its operators run on the CPU, and each launches a kernel that is timed by its size."""

    @classmethod
    def __torch_function__(cls, function, classes, args=(), kwargs=None):
        name = function.__name__
        if name in ("mm", "matmul", "neg", "neg_", "abs", "sum"):
            with torch._C.DisableTorchFunctionSubclass():
                size = args[0].numel()
            kernel(2 + size // 10_000)
            if size > 1 << 16:  # the CPU would take seconds
                return args[0]
        elif name == "item":
            kernel(1)
            runtime_call("cudaStreamSynchronize")
        return super().__torch_function__(function, classes, args, kwargs)


class TimingEvent:
    def __init__(self, enable_timing):
        self.at_us = None

    def record(self):
        self.at_us = sum(_queued_us)

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1000


class Graph(list):
    def replay(self):
        runtime_call("cudaGraphLaunch")
        for time_us in self:
            with record_function(f"fake node {time_us} 0 gemm none"):
                _queued_us.append(time_us)


@contextlib.contextmanager
def capture(graph):
    card.capture = graph
    yield
    card.capture = None


def install_tensors(patch):
    """`to("cuda")`, events and graphs. torch.compile cannot follow OnCard, and does nothing."""
    real_to = torch.Tensor.to

    real_empty = torch.empty

    def empty(*args, device=None, **kwargs):
        return real_empty(*args, device=None if device == "cuda" else device, **kwargs)

    def to(tensor, *args, **kwargs):
        if not str(args[:1]).startswith("('cuda"):
            return real_to(tensor, *args, **kwargs)
        card.initialised = True
        return tensor.as_subclass(OnCard)

    patch.setattr(torch.Tensor, "to", to)
    patch.setattr(torch, "compile", lambda function, **options: function)
    patch.setattr(torch, "empty", empty)
    for name, stand_in in {"Event": TimingEvent, "CUDAGraph": Graph, "graph": capture}.items():
        patch.setattr(torch.cuda, name, stand_in)
    card.has_tensors, card.initialised = True, False


def install_module(patch, device_type):
    import torch._inductor

    if not hasattr(torch, device_type):
        patch.setattr(torch, device_type, types.SimpleNamespace(), raising=False)
    for name, stand_in in {
        "is_available": lambda: True,
        "is_initialized": lambda: card.initialised,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_properties": lambda device=None: card,
        "clock_rate": lambda device=None: card.mhz,
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: _held_bytes(lambda pid: pid == os.getpid()),
        "get_allocator_backend": lambda: os.environ.get("ALLOCATOR", "native"),
        "mem_get_info": memory_info if "SILENT" not in os.environ else lambda device: None.free,
        "synchronize": (lambda: synchronize()) if device_type == "hpu" else synchronize,
    }.items():
        patch.setattr(getattr(torch, device_type), name, stand_in, raising=False)


def install_profiler(patch):
    real_init = torch.profiler.profile.__init__

    def init(profile, *, activities, **options):
        profile.on_card = set(activities) != {_CPU}
        card.traced = profile.on_card if card.traced is None else card.traced
        if profile.on_card:
            card.sessions, card.launches = card.sessions + 1, 0
        real_init(profile, activities=[_CPU], **options)

    patch.setattr(torch.profiler.profile, "__init__", init)
    read_profile = base.read_profile

    def read(profile):
        trace = read_profile(profile)
        if profile.on_card and os.environ.get("FAKE_DEVICE") != "hpu":  # its bridge adds none
            return add_device_rows(trace)
        trace.events = [event for event in trace.events if not event.name.startswith("fake ")]
        return trace

    patch.setattr(base, "read_profile", read)


def install(patch):
    device_type = os.environ.get("FAKE_DEVICE", "cuda")
    vars(card).update(mhz=1900, profiles=0, flushes=0, sessions=0, launches=0, traced=None)
    vars(card).update(capture=None, has_tensors=False, initialised=True)
    if device_type == "mps":
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.mps, "current_allocated_memory", lambda: 4096)
        patch.setattr(torch.mps, "synchronize", synchronize)
        return
    install_module(patch, device_type)
    patch.setattr(Accelerator, "flush_cache", flush_cache)
    if os.environ.get("FAKE_TENSORS"):
        install_tensors(patch)
    else:
        spare = lambda self, count: [kernel(1) for _ in range(count)]  # noqa: E731
        patch.setattr(Accelerator, "launch_spare_kernels", spare)
    if device_type == "npu":
        import fake_npu

        fake_npu.install(patch)
    else:
        install_profiler(patch)


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    fake_time.install(patch)
    install(patch)
