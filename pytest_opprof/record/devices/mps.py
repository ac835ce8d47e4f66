"""Apple GPUs. The profiler sees none of their kernels, so time is synchronised wall time."""

from __future__ import annotations

import torch

from pytest_opprof.record.devices.base import Device


class Mps(Device):
    type = "mps"

    @staticmethod
    def in_use() -> bool:
        return torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0

    @property
    def model(self) -> str:
        return "mps"  # the CPU's model names the chip

    def synchronize(self) -> None:
        torch.mps.synchronize()
