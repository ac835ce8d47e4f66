"""A compiled function that must stay in one graph."""

import torch
import torch.nn.functional as F


def gated_mlp(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def test_gated_mlp(opprof):
    # aot_eager needs no C++ compiler. Any backend is measured the same way.
    compiled = torch.compile(gated_mlp, backend="aot_eager")
    x, gate, up = torch.randn(64, 128), torch.randn(128, 256), torch.randn(128, 256)

    measured = opprof.measure(lambda: compiled(x, gate, up), budget_graph_breaks=0)

    torch.testing.assert_close(measured.result, gated_mlp(x, gate, up))
    if opprof.enabled:
        assert "aten::_to_copy" not in measured.ops
