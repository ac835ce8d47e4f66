"""Attention, counted as its eager form computes it, so that the backend makes no difference.

That means the whole score matrix even when causal, and nothing for recomputing it in backward.
"""

from __future__ import annotations

from math import prod
from typing import Any

from pytest_opprof.count.flops.arguments import Formula, Shape, broadcast, expect
from pytest_opprof.count.flops.matmul import linear


def _attention(query: Shape, key: Shape, value: Shape, *_: Any) -> int:
    """Shapes are [..., heads, tokens, features]."""
    expect(query[-1] == key[-1] and key[-2] == value[-2])
    # With grouped queries, the query has the most heads and so sets the count.
    heads = prod(broadcast(query[:-2], key[:-2], value[:-2]))
    return 2 * heads * query[-2] * key[-2] * (query[-1] + value[-1])


def _kernel(offsets_at: int, *, heads_first: bool = False) -> Formula:
    """A GPU kernel's own entry point, which also takes sequences of several lengths."""

    def formula(*args: Any) -> int:
        # Those lengths are the contents of a tensor, and contents are not recorded.
        expect(args[offsets_at] is None)
        if heads_first:
            return _attention(*args)
        return _attention(*((b, heads, tokens, size) for b, tokens, heads, size in args[:3]))

    return formula


def _backward(forward: Formula) -> Formula:
    # Each of the two products has two gradients.
    return lambda _grad, *args: 2 * forward(*args)


def _multi_head(query: Shape, key: Shape, *_: Any) -> int:
    (batch, queries, width), (_batch, keys, _width) = query, key
    projections = 2 * batch * (2 * queries + 2 * keys) * width * width
    return projections + _attention(query, key, key)


def _encoder_layer(source: Shape, *rest: Any) -> int:
    widen, narrow = rest[13], rest[15]
    expect(widen == narrow[::-1])
    return _multi_head(source, source) + 2 * linear(source, widen)


_BACKENDS = (
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_fused_attention_overrideable",
)

FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_BACKENDS, _attention),
    **{f"{name}_backward": _backward(_attention) for name in _BACKENDS},
    "aten::scaled_dot_product_attention": _attention,
    "aten::_scaled_dot_product_attention_math": _attention,
    "aten::_scaled_dot_product_attention_math_for_mps": _attention,
    "aten::_flash_attention_forward": _kernel(3),
    "aten::_flash_attention_backward": _backward(_kernel(5)),
    "aten::_efficient_attention_forward": _kernel(4),
    "aten::_efficient_attention_backward": _backward(_kernel(5)),
    "aten::_cudnn_attention_forward": _kernel(4, heads_first=True),
    "aten::_cudnn_attention_backward": _backward(_kernel(8, heads_first=True)),
    "aten::_native_multi_head_attention": _multi_head,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
}
