"""Accelerators that torch's own profiler serves: CUDA, ROCm, XPU, MTIA, Gaudi and Apple's GPUs."""

from __future__ import annotations

import inspect
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.record.torch_private.profiler import ACTIVITIES
from pytest_opprof.traces.events import DEVICE_WORK, Kind, Trace
from pytest_opprof.traces.launches import starts_kernel

_VISIBLE_DEVICES = {
    "cuda": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "hpu": ("HABANA_VISIBLE_MODULES",),
}


class Accelerator(Device):
    has_kernels = True

    def __init__(self, type: str, index: int | None = None) -> None:
        super().__init__()
        self.type = type
        self._module: Any = getattr(torch, type)
        self._index: int = _index_in_use(self._module) if index is None else index
        self._spare: torch.Tensor | None = None
        self.reports_memory = type == "cuda" and _has_native_allocator()
        self._has_clock = hasattr(self._module, "clock_rate")
        # Some backends have one device per process, and take no argument.
        takes_device = inspect.signature(self._module.synchronize).parameters
        self._which = (self._index,) if takes_device else ()

    @property
    def torch_name(self) -> str:
        return f"{self.type}:{self._index}"

    @property
    def model(self) -> str:
        name = getattr(self._module, "get_device_name", None)
        return str(name(self._index)) if name else self.type

    @property
    def lock_name(self) -> str:
        # An index means different cards under different lists of visible devices.
        describe = getattr(self._module, "get_device_properties", None)
        uuid = str(getattr(describe(self._index), "uuid", "")) if describe else ""
        if uuid.strip("0-"):
            return f"{self.type}-{uuid}"
        lists = (os.environ.get(name) for name in _VISIBLE_DEVICES.get(self.type, ()))
        visible = next(filter(None, lists), "").split(",")
        listed = visible[self._index].strip() if self._index < len(visible) else ""
        return f"{self.type}-{listed or self._index}"

    @property
    def activities(self) -> list[Any]:
        return activities_for(self.type)

    def synchronize(self) -> None:
        self._module.synchronize(*self._which)

    def launch_spare_kernels(self, count: int) -> None:
        if self._spare is None:
            with torch.inference_mode(False):
                self._spare = torch.zeros(1).to(self.torch_name)
        for _ in range(count):
            self._spare.neg_()

    def allocated_bytes(self) -> int:
        allocated = getattr(self._module, "memory_allocated", None)
        return int(allocated(*self._which)) if allocated else 0

    def free_bytes(self) -> int | None:
        with suppress(AttributeError, RuntimeError, AssertionError):  # not every backend says
            return int(self._module.mem_get_info(*self._which)[0])
        return None

    def made_current(self) -> AbstractContextManager[object]:
        if self._index == int(self._module.current_device()):
            return nullcontext()
        current: AbstractContextManager[object] = self._module.device(self._index)
        return current

    def clock_mhz(self) -> int | None:
        try:
            return int(self._module.clock_rate(self._index)) if self._has_clock else None
        except Exception:  # each vendor's optional management library has errors of its own
            self._has_clock = False
            return None

    def was_used(self, trace: Trace) -> bool:
        steps = [event for event in trace.events if event.kind is Kind.STEP]

        def in_step(at_ns: int) -> bool:
            return any(step.start_ns <= at_ns <= step.end_ns for step in steps)

        launches = [event for event in trace.events if event.kind is Kind.LAUNCH]
        work = {event.correlation for event in trace.events if event.kind in DEVICE_WORK}
        # Such as our own flushing of the cache.
        between_steps = {e.correlation for e in launches if not in_step(e.start_ns)} - {0}
        if (
            work - between_steps
            or any(starts_kernel(event) and in_step(event.start_ns) for event in launches)
            or any(block.on_device and in_step(block.at_ns) for block in trace.allocations)
        ):
            return True
        return not work and self._cannot_tell(trace)

    def _cannot_tell(self, trace: Trace) -> bool:
        """Called on a trace with no sign of the device. False if it is sure to have been idle."""
        if any(not block.on_device for block in trace.allocations):
            return False
        raise Unmeasurable(
            f"the profiler recorded nothing from {self.type}, which this process uses; for a CPU "
            'test, set device="cpu"'
        )


def activities_for(type: str) -> list[Any]:
    return [ACTIVITIES["CPU"], ACTIVITIES.get(type.upper(), ACTIVITIES["PrivateUse1"])]


def _has_native_allocator() -> bool:
    with suppress(AttributeError):  # a build without CUDA
        return torch.cuda.get_allocator_backend() == "native"
    return True


def _index_in_use(module: Any) -> int:
    """The current device, unless all tensors are on one other."""
    count = getattr(module, "device_count", lambda: 1)()
    if count > 1 and hasattr(module, "memory_allocated"):
        holding = [index for index in range(count) if module.memory_allocated(index)]
        if len(holding) == 1:
            return holding[0]
    return int(module.current_device())


class Cuda(Accelerator):
    def _cannot_tell(self, trace: Trace) -> bool:
        # A working profiler records at least our own calls to synchronize().
        if any(event.kind is Kind.LAUNCH for event in trace.events):
            return False
        raise Unmeasurable(
            "the profiler recorded nothing from the GPU. Its tracing library may lack "
            'privileges or be taken by another tool; for a CPU test, set device="cpu"'
        )


class Hpu(Accelerator):
    has_kernels = False

    @property
    def activities(self) -> list[Any]:
        return super().activities[:1]

    def launch_spare_kernels(self, count: int) -> None:
        """None is recorded, so none is lost."""

    def was_used(self, trace: Trace) -> bool:
        return True


class Mps(Device):
    type = "mps"
    reports_memory = False

    @staticmethod
    def in_use() -> bool:
        return torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0

    @property
    def model(self) -> str:
        return "mps"  # the CPU's model names the chip

    def synchronize(self) -> None:
        torch.mps.synchronize()
