"""Convolutions: every weight meets every position once, whatever the grouping."""

from __future__ import annotations

from math import prod
from typing import Any

from pytest_opprof.count.flops.arguments import Formula, Shape, expect


def _at_each_position(tensor: Shape, weight: Shape, *_: Any) -> int:
    """`tensor` is the output of a plain convolution, or the input of a transposed one."""
    rank = len(weight) - 2
    expect(rank > 0 and len(tensor) - rank in (1, 2))
    return 2 * prod(weight) * prod(tensor[: -rank - 1]) * prod(tensor[-rank:])


def _plain(
    source: Shape, weight: Shape, stride: list[int], padding: list[int], dilation: list[int]
) -> int:
    rank = len(weight) - 2
    # One value stands for all dimensions.
    settings = (each * rank if len(each) == 1 else each for each in (stride, padding, dilation))
    sizes = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap in zip(source[-rank:], weight[2:], *settings, strict=True)
    ]
    return _at_each_position((*source[:-rank], *sizes), weight)


def _plain_with(stride: int, padding: int, dilation: int) -> Formula:
    """The formula for an operator that has its settings at these positions."""
    return lambda *args: _plain(args[0], args[1], args[stride], args[padding], args[dilation])


def _either(source: Shape, weight: Shape, _bias: Any, *settings: Any) -> int:
    stride, padding, dilation, transposed = settings[:4]
    expect(transposed is not None)
    if transposed:
        return _at_each_position(source, weight)
    return _plain(source, weight, stride, padding, dilation)


def _backward(grad: Shape, source: Shape, weight: Shape, _bias: Any, *settings: Any) -> int:
    transposed: bool | None = settings[3]
    wanted: list[bool] = settings[6]
    expect(transposed is not None)
    # The gradients of the input and of the weight each cost one forward pass.
    return _at_each_position(source if transposed else grad, weight) * (wanted[0] + wanted[1])


def _fused(source: Shape, *rest: Any) -> int:
    # The overload that also adds a tensor takes it before the weight.
    weight, _bias, padding, stride, dilation = rest[:5] if isinstance(rest[2], list) else rest[1:6]
    return _plain(source, weight, stride, padding, dilation)


def _fused_in_place(other: Shape, source: Shape, *rest: Any) -> int:
    return _fused(source, other, *rest)


FORMULAS: dict[str, Formula] = {
    # padding="same" is not recorded. It is counted through the aten::convolution inside.
    **{f"aten::conv{rank}d": _plain_with(3, 4, 5) for rank in (1, 2, 3)},
    **{f"aten::conv_transpose{rank}d": _at_each_position for rank in (1, 2, 3)},
    "aten::convolution": _either,
    "aten::_convolution": _either,
    "aten::convolution_backward": _backward,
    "aten::mkldnn_convolution": _plain_with(4, 3, 5),
    "aten::cudnn_convolution": _plain_with(3, 2, 4),
    "aten::cudnn_convolution_relu": _plain_with(3, 4, 5),
    "aten::cudnn_convolution_add_relu": _plain_with(5, 6, 7),
    "aten::cudnn_convolution_transpose": _at_each_position,
    "aten::miopen_convolution": _plain_with(4, 3, 5),
    "aten::miopen_convolution_relu": _plain_with(3, 4, 5),
    "aten::miopen_convolution_add_relu": _plain_with(5, 6, 7),
    "aten::miopen_convolution_transpose": _at_each_position,
    "mkldnn::_convolution_pointwise": _fused,
    "mkldnn::_convolution_pointwise_": _fused_in_place,
    "mkldnn::_convolution_transpose_pointwise": _at_each_position,
}
