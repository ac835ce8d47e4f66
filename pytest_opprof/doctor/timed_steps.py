"""Tests for the gate on time. The doctor copies this file, and edits the copy to slow one down."""

from __future__ import annotations

import os
from typing import Any

import pytest
import torch

DEVICE = os.environ["OPPROF_DOCTOR_DEVICE"]
PLANTED_REPEATS = 1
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
