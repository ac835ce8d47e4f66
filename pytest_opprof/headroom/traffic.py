"""The bytes that an operator must move: each input read once, and the output written once.

The profiler records no outputs. Where the inputs do not give the output's size it is left out, so
that the limit errs on the low side.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from pytest_opprof.count.flops.arguments import Shape, arguments, broadcast
from pytest_opprof.traces.events import Inputs, describe_dtype

_COMPARISONS = re.compile(r"eq|ne|[lg][te]|logical_\w+|is(nan|inf|neginf)")


class Tensor(NamedTuple):
    shape: Shape
    dtype: str
    item_bytes: int

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


def tensors_of(inputs: Inputs | None, dtype_of_lists: str = "float") -> list[Tensor]:
    """The profiler gives no dtype for a list of tensors."""
    try:
        given = list(zip(arguments(inputs), inputs.dtypes, strict=False)) if inputs else []
    except TypeError:  # a file's shapes may be nested in any way
        return []
    found = []
    for value, dtype in given:
        if isinstance(value, tuple):
            found.append(_tensor(value, dtype))
        elif isinstance(value, list):
            found += [_tensor(one, dtype_of_lists) for one in value if isinstance(one, tuple)]
    return [tensor for tensor in found if all(isinstance(n, int) and n >= 0 for n in tensor.shape)]


def _tensor(shape: Shape, dtype: str) -> Tensor:
    return Tensor(shape, *describe_dtype(dtype))


def _read(tensors: list[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def _first(tensors: list[Tensor]) -> int:
    return tensors[0].size_bytes


def _like_first(tensors: list[Tensor]) -> int:
    return _read(tensors) + _first(tensors)


def _rows(tensors: list[Tensor]) -> int:
    """Only the rows that are looked up. They lie along the longest dimension or are longer."""
    table, indices = tensors[:2]
    return prod(indices.shape) * table.size_bytes // max((1, *table.shape)) + indices.size_bytes


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    """abs add addcdiv addcmul atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp
    clamp_max clamp_min cos div elu elu_backward eq erf exp exp2 expm1 floor floor_divide fmod ge
    gelu gelu_backward gt hardsigmoid hardswish hardswish_backward hardtanh hardtanh_backward isnan
    le leaky_relu leaky_relu_backward lerp log log1p log2 logical_and logical_not logical_or lt
    masked_fill maximum minimum mish mul nan_to_num ne neg pow reciprocal relu remainder round rsqrt
    rsub sgn sigmoid sigmoid_backward sign silu silu_backward sin softplus sqrt square sub tan tanh
    tanh_backward isinf isneginf threshold threshold_backward where native_dropout
    native_dropout_backward"""
)
_RULES: dict[frozenset[str], Callable[[list[Tensor]], int]] = {
    # Views, allocations and questions about a tensor.
    _names(
        """alias as_strided chunk contiguous detach empty empty_like empty_strided expand flatten
        is_nonzero lift_fresh narrow new_empty permute reshape _reshape_alias resize resolve_conj
        resolve_neg result_type select set slice split split_with_sizes squeeze t to transpose
        unbind unflatten unfold unsqueeze _unsafe_view view _local_scalar_dense record_stream
        is_same_size _has_compatible_shallow_copy_type type_as dropout _nnz unsafe_chunk
        unsafe_split cudnn_is_acceptable scalar_tensor expand_as view_as diagonal"""
    ): lambda _: 0,
    _names("fill zero"): _first,
    _names(
        """copy all amax amin any argmax argmin linalg_vector_norm max mean min nansum norm prod std
        sum var var_mean avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices _foreach_norm
        _foreach_copy _foreach_zero upsample_nearest2d upsample_bilinear2d"""
    ): _read,
    _names(
        """_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum flip roll
        tril triu native_layer_norm native_layer_norm_backward native_group_norm
        native_group_norm_backward native_batch_norm native_batch_norm_backward cudnn_batch_norm
        cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward _fused_rms_norm
        _fused_rms_norm_backward"""
    ): _like_first,
    _names("cat"): lambda tensors: 2 * _read(tensors),
    _names("embedding index_select"): _rows,
    # These write the gradient of their second argument, and need not read it.
    _names("nll_loss_backward avg_pool2d_backward max_pool2d_with_indices_backward"): _read,
    _names("nll_loss_forward gather index_add scatter scatter_add"): lambda some: _read(some[1:]),
    _names("_fused_adam _fused_adamw _fused_sgd _fused_adagrad"): _read,
}
_RULE_OF = {name: rule for names, rule in _RULES.items() for name in names}
#: These do nothing but call other operators, or nothing at all.
MAY_CALL_OTHERS = _names("contiguous flatten reshape to type_as dropout is_nonzero")


def base_name(op: str) -> str:
    """Such as add, for both aten::add and aten::add_."""
    return op.removeprefix("aten::").removesuffix("_") if op.startswith("aten::") else ""


def moved_bytes(op: str, tensors: list[Tensor], *, on_device: bool) -> int | None:
    """None for an operator that has no rule, or whose inputs were not recorded."""
    name = base_name(op)
    try:
        if name in ELEMENTWISE:
            return _elementwise(op, tensors, on_device)
        if name in _RULE_OF:
            return _RULE_OF[name](tensors) if tensors or _RULE_OF[name] is not _read else None
    except (IndexError, ValueError):
        return None
    if name.startswith("_foreach_") and name[len("_foreach_") :] in ELEMENTWISE and tensors:
        return _read(tensors) + _read(tensors) // _lists(tensors) * (on_device or op[-1] != "_")
    return None


def _lists(tensors: list[Tensor]) -> int:
    """How many lists of equal shapes these tensors came in."""
    shapes = [tensor.shape for tensor in tensors]
    return next(n for n in (3, 2, 1) if shapes[: len(shapes) // n] * n == shapes)


def _elementwise(op: str, tensors: list[Tensor], on_device: bool) -> int:
    # A CPU reads whatever it overwrites, and its peak has that in it: writing in place is free.
    if op.endswith("_") and not on_device:
        return max(_first(tensors), _read(tensors))
    widest = max(tensors, key=lambda tensor: (bool(tensor.shape), tensor.item_bytes))
    item_bytes = 1 if _COMPARISONS.fullmatch(base_name(op)) else widest.item_bytes
    return _read(tensors) + prod(broadcast(*(tensor.shape for tensor in tensors))) * item_bytes


def product_bytes(op: str, tensors: list[Tensor], flops: int) -> int:
    """For an operator that has a FLOP formula."""
    name, depth = base_name(op), 0
    if name in ("mm", "bmm", "addmm", "baddbmm") and len(tensors) > 1:
        depth = prod(tensors[name not in ("mm", "bmm")].shape[-1:])
    elif re.fullmatch(r"conv\dd|\w*convolution", name) and len(tensors) > 1:
        depth = prod(tensors[1].shape[1:])
    # Each element of the output takes `depth` multiply-adds.
    return _read(tensors) + (flops // (2 * depth) * tensors[0].item_bytes if depth else 0)
