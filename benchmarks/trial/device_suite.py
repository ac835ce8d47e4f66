"""The test file of the trial on an accelerator. A slowdown is a share of further repeats."""

import pytest
import torch
import torch.nn.functional as F
from plan import SLOWDOWNS

DEVICE = "cpu"  # the driver edits this in its copy
REPEATS = 20
OPERATORS = {
    "matmul": lambda x: x @ x,
    "add": lambda x: x + x,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "transposed_copy": lambda x: x.t().contiguous(),
    "sum": lambda x: x.sum(0),
    "sort": lambda x: x[:256].sort(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(8, -1, 256, 64)] * 3),
    "convolution": lambda x: F.conv2d(x.view(-1, 32, 64, 64), x[:32, :288].view(32, 32, 3, 3)),
    "tiny": lambda x: x[0, :8].neg(),
}
# Work grows with the repeats, and only time may catch them.
ONLY_TIME = {"time_us": 0.02, "flops": None, "allocated_bytes": None, "syncs": None}


@pytest.mark.parametrize("name", SLOWDOWNS)
def test_opprof(opprof, name):
    torch.manual_seed(0)
    side = 512 if DEVICE == "cpu" else 2048
    x, operator = torch.randn(side, side).to(DEVICE), OPERATORS[name.partition("-")[0]]
    for _ in opprof.steps(device=DEVICE, tolerance=ONLY_TIME):
        for _ in range(round(REPEATS * (1 + SLOWDOWNS[name]))):
            operator(x)
