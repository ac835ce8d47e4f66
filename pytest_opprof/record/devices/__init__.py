"""Finds the device that a measurement runs on."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from typing import Any

import torch

from pytest_opprof.record.devices.accelerator import Accelerator, Cuda, Hpu, Mps, activities_for
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.devices.npu import Ascend
from pytest_opprof.record.plan import DeviceAbsent
from pytest_opprof.record.torch_private.dispatch import third_party_backend

_FAMILIES: dict[str, type[Accelerator]] = {"cuda": Cuda, "npu": Ascend, "hpu": Hpu}


def find_device(name: str | None) -> Device:
    """The named device. With no name, an accelerator that this process uses, or else the CPU."""
    if name is None:
        if types := _initialised():
            return _FAMILIES.get(types[0], Accelerator)(types[0])
        return Mps() if Mps.in_use() else Device()
    type, _, index = name.partition(":")
    if type == "cuda" and _cuda_means_npu():
        type = "npu"
    if type == "cpu":
        return Device()
    if type == "mps":
        if torch.backends.mps.is_available():
            return Mps()
    elif _count(type) > int(index or 0):
        return _FAMILIES.get(type, Accelerator)(type, int(index) if index else None)
    raise DeviceAbsent(f"device {name!r} is not available here; skip the test where it is absent")


def is_present(device_type: str) -> bool:
    return torch.backends.mps.is_available() if device_type == "mps" else _count(device_type) > 0


def is_any_in_use() -> bool:
    return bool(_initialised())


def traced_activities() -> list[Any]:
    """Those of a device that torch's own profiler could trace here, or none."""
    types = () if _cuda_means_npu() else ("cuda", "xpu", "mtia", third_party_backend())
    return next((activities_for(one) for one in types if one != "npu" and _count(one)), [])


def free_device_bytes() -> int | None:
    """On the accelerator that this process uses, if it says."""
    return find_device(None).free_bytes()


def release_memory() -> None:
    """Hands cached device memory back, or one process's peak would starve the others."""
    for type in _initialised():
        gc.collect()
        # After a fault on the device every call raises, and the test has reported that already.
        with suppress(RuntimeError):
            getattr(getattr(torch, type), "empty_cache", bool)()


def _cuda_means_npu() -> bool:
    """That module copies torch.npu over torch.cuda."""
    return "torch_npu.contrib.transfer_to_npu" in sys.modules


def _initialised() -> list[str]:
    types = dict.fromkeys(("npu", "cuda", "xpu", "hpu", "mtia", third_party_backend()))
    return [one for one in types if getattr(getattr(torch, one, None), "is_initialized", bool)()]


def _count(type: str) -> int:
    module = getattr(torch, type, None)
    if not hasattr(module, "synchronize") or not getattr(module, "is_available", bool)():
        return 0
    return int(getattr(module, "device_count", lambda: 1)())
