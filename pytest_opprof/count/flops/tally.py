"""Adds up a tree of events, counting each piece of arithmetic at one level only."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec import Struct

from pytest_opprof.count.flops.registry import (
    BUILT_IN,
    REGISTERED,
    built_in_flops,
    registered_flops,
)
from pytest_opprof.count.steps import Node
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind
from pytest_opprof.traces.launches import starts_kernel


class Role(enum.Enum):
    WRAPPER = enum.auto()  # not an operator: an autograd node, a dispatch mode, ...
    LIGHT = enum.auto()  # does no arithmetic of its own that we count
    FORMULA = enum.auto()
    HEAVY = enum.auto()  # always listed, since what it calls is only part of its work
    SUSPECT = enum.auto()  # listed unless something that it calls is counted
    CUSTOM = enum.auto()  # the same, from outside torch
    COMPILED = enum.auto()
    OPAQUE = enum.auto()  # runs a model, or a part of one, without showing its operators
    SPARSE = enum.auto()  # shows that the product around it is sparse, which shapes do not
    SUBCLASS = enum.auto()  # a tensor subclass takes over, and may compute on other shapes


_SPARSE = frozenset(
    f"aten::{name}" for name in ("_nnz", "_indices", "crow_indices", "ccol_indices")
)
_COMPILED = re.compile(r"triton_(?!\w*::)|(graph_\d+_)?cpp_fused|## Call CompiledFxGraph")
# TorchScript's fusers: oneDNN Graph's, and its own where that has taken in a product.
_FUSED_SCRIPT = re.compile(r"LlgaPartition_\d+$|fused_\w*(conv|matmul)\w*$")
_OPERATOR = re.compile(r"(\w+)::(\w+)")
_PLUMBING = re.compile(
    r"_?c10d\w*|prims?|\w+prims|profiler|inductor|symm_mem|_dtensor|fsdp|streams|export"
)
_TORCH_LIBRARIES = re.compile(r"aten|_?quantized|quantization|onednn|mkl|mkldnn\w*|sparse")
_HEAVY = re.compile(
    r"_?fft_(?!\w*(shift|freq))\w+|i?stft|_?[cp]dist(_forward|_backward)?"
    r"|_?linalg_(?!cross|diagonal|matmul|matrix_power|multi_dot|vander|vecdot|check|_|\w*norm)\w+"
    r"|cholesky\w*|p?inverse|(s?log)?det|svd|qr|geqrf|or[gm]qr|\w+_solve|_lu_with_info|matrix_exp"
)
_PRODUCT = re.compile(
    r"(^|_)(\w*addmm|(hsp|s|b|int4)?mm|matmul|q?linear|q?conv(\dd|olution)?|attention|rnn|lstm|gru)"
    r"(_|$)"
)
# Named after a product, but only preparing its weights or applying its gates.
_AROUND_PRODUCT = re.compile(r"prepack(_|$)|_pack_|unpack(_|$)|reorder|(flatten|quantize)_weight")
_GATES = ("_thnn_fused_", "_thnn_differentiable_")


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role:
    if name in BUILT_IN:
        return Role.FORMULA
    if name in _SPARSE:
        return Role.SPARSE
    if name == "PythonSubclass":
        return Role.SUBCLASS
    if _COMPILED.match(name):
        return Role.COMPILED
    if name == labels.PACKAGED_MODEL or _FUSED_SCRIPT.match(name):
        return Role.OPAQUE
    if not (match := _OPERATOR.fullmatch(name)):
        return Role.WRAPPER
    namespace, op = match.groups()
    if _PLUMBING.fullmatch(namespace):
        return Role.LIGHT
    if not _TORCH_LIBRARIES.fullmatch(namespace):
        return Role.CUSTOM
    if _HEAVY.fullmatch(op):
        return Role.HEAVY
    if _PRODUCT.search(op) and not _AROUND_PRODUCT.search(op) and not op.startswith(_GATES):
        return Role.SUSPECT
    return Role.LIGHT


# One entry each: a generated kernel's name changes with everything that is fused into it.
COMPILED_KERNELS = "torch.compile kernels"
PACKAGED_KERNELS = "AOTInductor kernels"
SCRIPT_KERNELS = "TorchScript kernels"
BARE_KERNELS = "kernels launched outside an operator"

# Packages that run an exported model without torch.
_RUNTIME = re.compile(r"-packages[/\\](onnxruntime|openvino|tensorrt|executorch|tvm|coremltools)\b")
_NO_NAMES: frozenset[str] = frozenset()


class Flops(Struct):
    total: int = 0
    uncounted: set[str] = set()  # operators that may do heavy arithmetic that `total` lacks


class _Tally(Struct, gc=False):
    """What has been found at and below one node."""

    flops: int = 0
    counted: bool = False  # a formula applied, though an empty tensor may have made it 0
    uncounted: frozenset[str] = _NO_NAMES
    sparse: bool = False
    overrides: bool = False  # knows better than the formulas of the operators around it

    def add(self, other: _Tally) -> None:
        self.flops += other.flops
        self.counted |= other.counted
        self.sparse |= other.sparse
        self.overrides |= other.overrides
        if other.uncounted:
            self.uncounted |= other.uncounted


class _Visit(Struct):
    event: Event
    role: Role
    children: Iterator[Node]
    inner: _Tally
    in_operator: bool  # this node or one around it accounts for the kernels launched here
    in_aten: bool


def other_runtimes(files: Iterable[str]) -> set[str]:
    """Entries for `uncounted`, from the files whose code ran in a step."""
    return {f"{found[1]} kernels" for file in files if (found := _RUNTIME.search(file))}


def count_flops(node: Node) -> Flops:
    """The FLOPs of a host event and of everything below it."""
    found = _Tally()
    stack = [_Visit(node.event, Role.WRAPPER, iter([node]), found, False, False)]
    while True:
        visit = stack[-1]
        for child in visit.children:
            if (deeper := _enter(child, visit)) is not None:
                stack.append(deeper)
                break
        else:
            stack.pop()
            if not stack:
                return Flops(found.flops, set(found.uncounted))
            stack[-1].inner.add(_settle(visit.event, visit.role, visit.inner))


def _enter(node: Node, parent: _Visit) -> _Visit | None:
    """None when there is nothing more to learn from the node."""
    event, name = node.event, node.event.name
    if event.kind is Kind.OP and name in REGISTERED:
        parent.inner.add(_by_user(event))
        return None
    if not parent.in_operator and starts_kernel(event):
        parent.inner.uncounted |= {BARE_KERNELS}
    # torch.jit.optimize_for_inference leaves only this trace of the convolutions that follow.
    if name == "aten::to_mkldnn" and parent.event is not event and _is_script(parent):
        parent.inner.uncounted |= {SCRIPT_KERNELS}
    role = role_of(name)
    # Inductor marks its graphs with a region; any other label just happens to match.
    if event.kind is not Kind.OP and not (role is Role.COMPILED and name.startswith("##")):
        role = Role.WRAPPER
    # A backend may implement a copy or a relu with an operator of its own.
    if role is Role.CUSTOM and parent.in_aten:
        role = Role.LIGHT
    if not node.children and role in (Role.LIGHT, Role.WRAPPER):
        return None
    in_operator = parent.in_operator or role is not Role.WRAPPER
    in_aten = parent.in_aten or name.startswith("aten::")
    return _Visit(event, role, iter(node.children), _Tally(), in_operator, in_aten)


def _is_script(visit: _Visit) -> bool:
    """TorchScript records each of its functions as an operator with no namespace."""
    return visit.event.kind is Kind.OP and visit.event.name.isidentifier()


def _by_user(event: Event) -> _Tally:
    if event.inputs is None:
        return _Tally(uncounted=frozenset({event.name}))
    flops = registered_flops(event.name, event.inputs)
    # A formula for, say, aten::sum must not displace that of a convolution which calls it.
    return _Tally(flops, counted=True, overrides=event.name in BUILT_IN)


def _settle(event: Event, role: Role, inner: _Tally) -> _Tally:
    """A node's tally, given that of its children."""
    if role is Role.FORMULA:
        if inner.sparse:
            return _Tally(uncounted=frozenset({f"{event.name} (sparse)"}), sparse=True)
        flops = None if inner.overrides else built_in_flops(event.name, event.inputs)
        # Under vmap only the inner operators show the mapped dimension, which at least doubles.
        if flops is not None and inner.flops < max(2 * flops, 1):
            return _Tally(flops, counted=True)
    if role is Role.HEAVY or (
        role in (Role.FORMULA, Role.SUSPECT, Role.CUSTOM) and not inner.counted
    ):
        # The outermost name stays the same when strides or sizes pick another inner operator.
        inner.uncounted = frozenset({event.name})
    elif role is Role.COMPILED:
        inner.uncounted |= {COMPILED_KERNELS}
    elif role is Role.OPAQUE:
        packaged = event.name == labels.PACKAGED_MODEL
        inner.uncounted |= {PACKAGED_KERNELS if packaged else SCRIPT_KERNELS}
    elif role is Role.SPARSE:
        inner.sparse = True
    elif role is Role.SUBCLASS:
        inner.overrides |= inner.counted
    return inner
