"""Gaudi. Its kernels reach only an exported trace, so time is synchronised wall time."""

from __future__ import annotations

from typing import Any

from pytest_opprof.record.devices.accelerator import Accelerator
from pytest_opprof.trace.model import Trace


class Hpu(Accelerator):
    has_kernels = False

    @property
    def activities(self) -> list[Any]:
        return super().activities[:1]

    def launch_spare_kernels(self, count: int) -> None:
        """None is recorded, so none is lost."""

    def was_used(self, trace: Trace) -> bool:
        return True
