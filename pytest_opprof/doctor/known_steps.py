"""Tests whose counts are known. The doctor copies this file, and pytest runs it."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch

DEVICE = os.environ["OPPROF_DOCTOR_DEVICE"]
TYPE = DEVICE.partition(":")[0]
MODULE: Any = getattr(torch, TYPE, None)
SIDE = 256
pytestmark = pytest.mark.perf(device=DEVICE)
if ":" in DEVICE and hasattr(MODULE, "set_device"):  # events and graphs use the current one
    MODULE.set_device(DEVICE)


def matrix(side: int = SIDE) -> torch.Tensor:
    return torch.ones(side, side).to(DEVICE)


@pytest.mark.perf(device="cpu")
def test_cpu_first(opprof: Any) -> None:
    opprof(torch.ones(SIDE).neg)


def test_counts(opprof: Any) -> None:
    x = matrix()
    opprof.measure(lambda: x.neg().abs(), name="two kernels")
    opprof.measure(lambda: x @ x, name="product")
    opprof.measure(lambda: x[0, 0].item(), name="read")


def test_event_timer(opprof: Any) -> None:
    if TYPE == "cpu" or not hasattr(MODULE, "Event"):
        pytest.skip("it has no event timer")
    x = matrix(4096)  # long enough for the gaps between kernels not to matter
    opprof(torch.mm, x, x)
    start, end = (MODULE.Event(enable_timing=True) for _ in range(2))
    torch.mm(x, x)  # keeps the device busy while the others are launched
    start.record()
    for _ in range(10):
        torch.mm(x, x)
    end.record()
    end.synchronize()
    Path("event_us.json").write_text(json.dumps(start.elapsed_time(end) * 100))


def test_backward(opprof: Any) -> None:
    x, weight = matrix(), matrix().requires_grad_()
    for _ in opprof.steps():
        loss = torch.mm(x, weight).sum()
        loss.backward()


def test_thirty_profiles(opprof: Any) -> None:
    x = matrix()
    for number in range(30):
        opprof.measure(x.neg, name=str(number), max_steps=9, explain=False)


def test_graph(opprof: Any) -> None:
    if TYPE != "cuda":
        pytest.skip("only CUDA and ROCm capture graphs")
    x, graph = matrix(), torch.cuda.CUDAGraph()
    x.neg().abs()
    with torch.cuda.graph(graph):
        x.neg().abs()
    opprof(graph.replay)


def test_compiled(opprof: Any) -> None:
    # Inductor takes a minute on a CPU, and needs a C compiler on any device.
    backend = "inductor" if TYPE in ("cuda", "xpu") and shutil.which("cc") else "aot_eager"
    opprof(torch.compile(lambda x: torch.mm(x, x).neg().abs(), backend=backend), matrix())


@pytest.mark.parametrize("mode", ["fullgraph", "reduce-overhead"])
def test_compiled_in_mode(opprof: Any, mode: str) -> None:
    uses_inductor = TYPE == "cuda" and shutil.which("cc")
    if mode == "reduce-overhead" and not uses_inductor:
        pytest.skip("CUDA graphs need CUDA or ROCm, and a C compiler")
    options: dict[str, Any] = {"mode": mode} if mode != "fullgraph" else {"backend": "aot_eager"}
    step = torch.compile(lambda x: torch.mm(x, x).neg().abs(), fullgraph=True, **options)
    with torch.no_grad():
        result = opprof(step, matrix())
    assert result.shape == (SIDE, SIDE)
    result.sum().item()  # a result that a later replay has overwritten would raise
