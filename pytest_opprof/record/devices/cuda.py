"""NVIDIA and AMD GPUs, which torch both calls "cuda"."""

from __future__ import annotations

import torch
from torch.profiler import ProfilerActivity

from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.trace.model import DEVICE_WORK, Kind, Trace, starts_kernel


class Cuda(Device):
    type = "cuda"
    has_kernels = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__()
        self._index = torch.cuda.current_device() if index is None else index

    @property
    def torch_name(self) -> str:
        return f"cuda:{self._index}"

    @property
    def model(self) -> str:
        return torch.cuda.get_device_name(self._index)

    @property
    def lock_name(self) -> str:
        # An index means different cards under different CUDA_VISIBLE_DEVICES.
        return f"cuda-{torch.cuda.get_device_properties(self._index).uuid}"

    @property
    def activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU, ProfilerActivity.CUDA]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def was_used(self, trace: Trace) -> bool:
        if any(event.kind in DEVICE_WORK or starts_kernel(event) for event in trace.events):
            return True
        # A working profiler records at least our own calls to synchronize().
        if not any(event.kind is Kind.LAUNCH for event in trace.events):
            raise Unmeasurable(
                "the profiler recorded nothing from the GPU. Its tracing library may lack "
                'privileges or be taken by another tool; for a CPU test, set device="cpu"'
            )
        return any(allocation.on_device for allocation in trace.allocations)
