"""Performance regression tests for PyTorch. These names are the whole public interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_opprof.count.flops import register_flops
    from pytest_opprof.fixture import Opprof
    from pytest_opprof.measurement import Measurement
    from pytest_opprof.record.torch_private.fake import fake_tensors

__all__ = ["Measurement", "Opprof", "fake_tensors", "register_flops"]

_HOMES = {
    "Measurement": "measurement",
    "Opprof": "fixture",
    "fake_tensors": "record.torch_private.fake",
    "register_flops": "count.flops",
}


def __getattr__(name: str) -> object:
    # On demand, so that the opprof command does not import pytest.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
