"""Follows the storages that steps use, which shows what no allocator reports.

An allocator sees neither the memory that was alive before a step, such as weights and optimizer
state, nor any for tensors without data. A dispatch mode sees every storage that an operator takes
or returns, and a weak reference tells when it dies.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pytest_opprof.model.work import MemoryKind
from pytest_opprof.record.torch_private.c10d import mark_unsent, process_group_backend
from pytest_opprof.record.torch_private.dispatch import (
    OperatorWatch,
    is_bookkeeping,
    leave_mark,
    tensors_in,
    unrecorded,
)
from pytest_opprof.record.torch_private.fake import holds_data, is_fake_mode_on
from pytest_opprof.traces.events import Allocation, Trace

__tracebackhide__ = True

_MARK = "opprof::blocks "
_SUBCLASS = "PythonSubclass"
# A real step may use meta tensors to learn shapes or to load a model, and must keep its time.
_WITHOUT_DATA_SHARE = 0.75


@dataclass(eq=False)
class Block:
    kind: MemoryKind
    device: str | None  # None if it holds no data
    first_bytes: int = 0  # if it was alive before the watch began
    size_bytes: int = 0
    was_sent: bool = False


class StorageWatch(OperatorWatch):
    def __init__(self) -> None:
        super().__init__()
        #: In order, each block that grew or shrank, and by how much.
        self.changes: list[tuple[Block, int]] = []
        self.older: list[Block] = []
        self.operators = 0
        #: Stands in for the allocator in a profile, and keeps torch's fake operators out of it.
        self.marks = False
        self._live: dict[int, tuple[Block, object]] = {}
        self._seen_bytes: Counter[bool] = Counter()  # of all blocks, by whether they hold data
        self._marked = 0
        self._in_optimizer = False
        self._ignoring = False

    @property
    def saw_no_data(self) -> bool:
        return self._seen_bytes[False] > _WITHOUT_DATA_SHARE * self._seen_bytes.total()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each step."""
        resize = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:  # as FSDP frees its weights
            self._find(storage, None, is_new=False)
            result = resize(storage, size)
            self._find(storage, None, is_new=False)
            return result

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", resize_))
            stack.enter_context(register_optimizer_step_pre_hook(self._optimizer_begins))
            stack.enter_context(register_optimizer_step_post_hook(self._optimizer_ends))
            stack.enter_context(self._ignoring_sharding_rules())
            with self:
                yield
        self.mark()

    def mark(self) -> None:
        if self.marks and self._marked < len(self.changes):
            leave_mark(f"{_MARK}{self._marked} {len(self.changes)}")
        self._marked = len(self.changes)

    def read_marks(self, trace: Trace) -> None:
        """Replaces the trace's allocations, and drops what only shows that a mode was on."""
        trace.allocations, events, mode = [], [], None
        for event in sorted(trace.events, key=lambda event: event.start_ns):
            if event.name.startswith(_MARK):
                first, last = map(int, event.name.removeprefix(_MARK).split())
                trace.allocations += [
                    Allocation(event.start_ns, size_bytes, event.lane, False, id(block))
                    for block, size_bytes in self.changes[first:last]
                ]
            elif event.name == "PythonDispatchMode":
                mode = event
            elif event.name == _SUBCLASS and mode:  # as it shows where no mode is on
                events.append(replace(mode, name=_SUBCLASS))
            elif not event.name.startswith(("profiler::", "prim::")):
                events.append(event)
        trace.events = events

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._ignoring or is_bookkeeping(func):
            return func(*args, **kwargs)
        inputs = list(tensors_in([args, list(kwargs.values())]))
        in_accumulation = type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"
        for tensor in inputs:
            self._see(tensor, "gradients" if in_accumulation else None, is_new=False)
        if any(map(_wraps_others, inputs)) and isinstance(func, torch._ops.OpOverload):
            if self.marks:
                leave_mark(_SUBCLASS)
            return NotImplemented  # the subclass comes back with the tensors that it holds
        self.operators += 1
        self.mark()
        with unrecorded(self.marks):
            # Its fake form returns a new tensor, where the real one returns its argument.
            waits = self.marks and func.__name__.startswith("wait_tensor")
            result = args[0] if waits else func(*args, **kwargs)
        for tensor in tensors_in([result]):
            self._see(tensor, "gradients" if in_accumulation else None, is_new=True)
        if self.marks:
            mark_unsent(func, args, result)
        elif getattr(func, "namespace", "") == "c10d" and process_group_backend() != "fake":
            self._count_as_freed(inputs)
        self.mark()
        return result

    def _see(self, tensor: torch.Tensor, kind: MemoryKind | None, *, is_new: bool) -> None:
        if isinstance(tensor, torch.nn.Parameter):
            kind = "parameters"
        if _wraps_others(tensor):
            for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
                for inner in tensors_in([getattr(tensor, name)]):
                    self._see(inner, kind, is_new=is_new)
        elif tensor.layout is not torch.strided:
            for inner in _sparse_parts(tensor) if holds_data(tensor) else ():
                self._see(inner, kind, is_new=is_new)
        else:
            try:
                storage = tensor.untyped_storage()
            except (NotImplementedError, RuntimeError):  # a backend that keeps its own
                return
            self._find(storage, kind, is_new=is_new)

    def _find(
        self, storage: torch.UntypedStorage, kind: MemoryKind | None, *, is_new: bool
    ) -> None:
        key, size_bytes = id(storage), storage.nbytes()
        if key in self._live:
            block = self._live[key][0]
        else:
            device = None if storage.device.type == "meta" else storage.device.type
            block = Block("activations" if is_new and not self._in_optimizer else "other", device)
            self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))
            self._seen_bytes[device is not None] += size_bytes
            if not is_new:
                block.first_bytes = block.size_bytes = size_bytes
                self.older.append(block)
        makes_a_module = kind == "parameters" and block.kind == "activations"
        if makes_a_module and block.device is None and not is_fake_mode_on():
            # As a loader does, which then puts real weights in their place without any operator.
            self._seen_bytes.update({False: -size_bytes, True: size_bytes})
        block.kind = kind or block.kind
        self._resize(block, size_bytes)

    def _count_as_freed(self, sent: list[torch.Tensor]) -> None:
        """As in a profile, since gloo's threads let go of them at a time of their own."""
        for tensor in (t for t in sent if t.is_cpu and t.layout is torch.strided):
            block, _ = self._live.get(id(tensor.untyped_storage()), (None, None))
            if block and not block.first_bytes:
                self._resize(block, 0)
                block.was_sent = True

    def _free(self, key: int) -> None:
        self._resize(self._live.pop(key)[0], 0)

    def _resize(self, block: Block, size_bytes: int) -> None:
        if size_bytes != block.size_bytes and not block.was_sent:
            self.changes.append((block, size_bytes - block.size_bytes))
            block.size_bytes = size_bytes

    def _optimizer_begins(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._in_optimizer = True
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._see(parameter, "parameters", is_new=False)
                if parameter.grad is not None:
                    self._see(parameter.grad, "gradients", is_new=False)

    def _optimizer_ends(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._in_optimizer = False
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        for tensor in tensors_in([list(state.values()) for state in states]):
            self._see(tensor, "optimizer_state", is_new=False)

    @contextmanager
    def _ignoring_sharding_rules(self) -> Iterator[None]:
        """DTensor learns a result's shape by running the operator at full size, without data."""
        rules = getattr(
            sys.modules.get("torch.distributed.tensor._sharding_prop"), "ShardingPropagator", None
        )
        names = ("_propagate_tensor_meta_non_cached", "propagate_op_sharding_non_cached")
        with ExitStack() as stack:
            for name in filter(lambda name: hasattr(rules, name), names):
                stack.enter_context(
                    mock.patch.object(rules, name, self._ignored(getattr(rules, name)))
                )
            yield

    def _ignored(self, function: Any) -> Any:
        def ignored(*args: Any, **kwargs: Any) -> Any:
            before, self._ignoring = self._ignoring, True
            try:
                with unrecorded(self.marks and not before):
                    return function(*args, **kwargs)
            finally:
                self._ignoring = before

        return ignored

    def forget_all(self) -> None:
        """So that no later free calls back."""
        self._live.clear()


def _wraps_others(tensor: torch.Tensor) -> bool:
    return type(tensor) is not FakeTensor and is_traceable_wrapper_subclass(tensor)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        if tensor.layout is torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []
