"""Finds the device that a measurement runs on."""

from __future__ import annotations

import torch

from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.devices.cuda import Cuda
from pytest_opprof.record.plan import Unmeasurable


def find_device(name: str | None) -> Device:
    """The named device. With no name, an accelerator that this process uses, or else the CPU."""
    if name is None:
        return Cuda() if torch.cuda.is_initialized() else Device()
    device_type, _, index = name.partition(":")
    if device_type == "cpu":
        return Device()
    if device_type == "cuda" and int(index or 0) < torch.cuda.device_count():
        return Cuda(int(index) if index else None)
    raise Unmeasurable(f"device {name!r} is not available here; skip the test where it is absent")
