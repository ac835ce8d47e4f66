"""A PyPTO kernel on its CPU simulator. It needs `pip install pypto==0.2.0` and g++, but no NPU.

Record a baseline with --opprof-update. With TILE_ROWS = 1, a check then fails and says why.
"""

import shutil

import pytest
import torch

# Without the package, this folder itself could be imported as "pypto".
pytest.importorskip("pypto.frontend", reason="needs pypto")
if not shutil.which("g++"):
    pytest.skip("PyPTO's simulator needs g++", allow_module_level=True)

import pypto

TILE_ROWS = 16


@pypto.frontend.jit(
    runtime_options={"run_mode": pypto.RunMode.SIM},
    debug_options={"runtime_debug_mode": 1},  # writes the swimlane
)
def softmax(
    x: pypto.Tensor([256, 256], pypto.DT_FP32), out: pypto.Tensor([256, 256], pypto.DT_FP32)
):
    pypto.set_vec_tile_shapes(TILE_ROWS, 256)
    e = pypto.exp(x - pypto.amax(x, -1, True))
    out[:] = e / pypto.sum(e, -1, True)


@pytest.mark.perf(budget_us=800)
def test_softmax(opprof, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # every call adds over a megabyte to output/
    x = torch.randn(256, 256)
    softmax(x, torch.empty_like(x))
    opprof.load("output")
