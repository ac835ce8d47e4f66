"""Tests for the gate on time. The doctor copies this file, and edits the copy to slow one down."""

from __future__ import annotations

import os
from typing import Any

import pytest
import torch

DEVICE = os.environ["OPPROF_DOCTOR_DEVICE"]
PLANTED_REPEATS = 1
_LARGE_SHARE = 0.6  # of the memory, so that no two copies fit
# Only time may catch it.
pytestmark = pytest.mark.perf(device=DEVICE, tolerance={"flops": None, "allocated_bytes": None})


def measure(opprof: Any, repeats: int) -> None:
    side = 192 if DEVICE == "cpu" else 2048  # a fraction of a millisecond on either
    x = torch.ones(side, side).to(DEVICE)
    for _ in opprof.steps():
        for _ in range(4 * repeats):
            torch.mm(x, x)


@pytest.mark.parametrize("copy", range(6))
def test_unchanged(opprof: Any, copy: int) -> None:
    measure(opprof, 1)


def test_planted(opprof: Any) -> None:
    measure(opprof, PLANTED_REPEATS)


@pytest.fixture
def large_model() -> torch.Tensor:
    module = getattr(torch, DEVICE.partition(":")[0], None)
    if DEVICE == "cpu" or not hasattr(module, "mem_get_info"):
        pytest.skip("the device does not say how much memory it has")
    free_bytes = module.mem_get_info(DEVICE)[0]  # type: ignore[union-attr]
    return torch.empty(int(_LARGE_SHARE * free_bytes), dtype=torch.uint8, device=DEVICE)


def test_large(opprof: Any, large_model: torch.Tensor) -> None:
    measure(opprof, PLANTED_REPEATS)
