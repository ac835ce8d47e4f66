"""Matrix products. einsum, tensordot, bilinear and the like are counted through these."""

from __future__ import annotations

from math import prod
from typing import Any

from pytest_opprof.count.flops.arguments import Formula, Shape, broadcast, expect, skipping


def matmul(left: Shape, right: Shape, *_: Any) -> int:
    rows = left[-2] if len(left) > 1 else 1
    depth, columns = right[-2:] if len(right) > 1 else (right[0], 1)
    expect(left[-1] == depth)
    return 2 * prod(broadcast(left[:-2], right[:-2])) * rows * depth * columns


def linear(source: Shape, weight: Shape, *_: Any) -> int:
    expect(source[-1] == weight[-1])
    return 2 * prod(source[:-1]) * prod(weight)


def _linear_backward(source: Shape, _grad: Shape, weight: Shape, wanted: list[bool]) -> int:
    return linear(source, weight) * (wanted[0] + wanted[1])


def _matmul_backward(_grad: Shape, left: Shape, right: Shape, wanted: list[bool]) -> int:
    return matmul(left, right) * (wanted[0] + wanted[1])


def _grouped(left: Shape, right: Shape, *_: Any) -> int:
    if len(left) == len(right):
        return matmul(left, right)
    # The groups share out the flat operand, so each part of it meets one matrix of the other.
    return matmul(left[-2:], right[-2:])


def _pairwise(lefts: list[Shape], rights: list[Shape], *_: Any) -> int:
    expect(lefts)
    return sum(matmul(left, right) for left, right in zip(lefts, rights, strict=True))


def _fused_linear(source: Shape, *rest: Any) -> int:
    # The overload that also adds a tensor takes it before the weight, and is one shorter.
    return linear(source, rest[1] if len(rest) == 4 else rest[0])


def _packed_linear(source: Shape, _packed: Shape, weight: Shape, *_: Any) -> int:
    return linear(source, weight)


_PRODUCTS = ("mm", "bmm", "mv", "dot", "vdot", "matmul", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
_ACCUMULATING = ("addmm", "addbmm", "baddbmm", "addmv")
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")

FORMULAS: dict[str, Formula] = {
    **{f"aten::{name}": matmul for name in _PRODUCTS},
    **{f"aten::{name}{end}": skipping(1, matmul) for name in _ACCUMULATING for end in ("", "_")},
    **{f"aten::{name}": _grouped for name in _GROUPED},
    "aten::_addmm_activation": skipping(1, matmul),
    "aten::_foreach_mm": _pairwise,
    "aten::matmul_backward": _matmul_backward,
    "aten::linear": linear,
    "aten::linear_backward": _linear_backward,
    "aten::mkldnn_linear": linear,
    "aten::mkldnn_linear_backward": _linear_backward,
    "mkldnn::_linear_pointwise": _fused_linear,
    "mkl::_mkl_linear": _packed_linear,
}
