"""A transformer block, and the attention inside it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(batch, tokens, width))


class Block(nn.Module):
    def __init__(self, width=64, heads=4):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads)

    def forward(self, x):
        return x + self.attn(self.norm(x))


@pytest.mark.perf(budget_us=50_000, budget_syncs=0)
def test_attention(opprof):
    q = torch.randn(2, 4, 128, 32)
    out = opprof(F.scaled_dot_product_attention, q, q, q)
    assert out.shape == q.shape


def test_blocks(opprof):
    model = nn.Sequential(Block(), Block()).eval()
    x = torch.randn(2, 256, 64)
    with torch.no_grad():
        assert opprof(model, x).isfinite().all()
