"""Marks each collective in the profile, and makes the memory of such a step repeat exactly.

gloo's threads hold a collective's tensors for a moment after it is done. If they let go last, the
profiler misses the free, and the step seems to leak. So a block counts as freed once a collective
has been given it, and what those threads allocate is left out.

The profiler records neither the group nor the dtype of a list of tensors. But torch.distributed's
functions, functional collectives, DDP, FSDP, DTensor and compiled code all end in c10d's few
operators. So while steps are profiled, each of those gets a kernel that marks it and passes it on.
Unlike a dispatch mode, that leaves torch.compile and every other operator alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.profiler import record_function

from pytest_opprof.traces.events import Allocation, Event, Kind, Trace
from pytest_opprof.traces.labels import CollectiveMark

__tracebackhide__ = True

_PREFIX = "opprof::sent "


def sent_label(addresses: Iterable[int]) -> str:
    """For a range around the call that starts a collective."""
    return _PREFIX + " ".join(map(str, addresses))


def free_sent_blocks(trace: Trace) -> None:
    calls = [event for event in trace.events if event.name.startswith(_PREFIX)]
    if not calls:
        return
    trace.events = [event for event in trace.events if not event.name.startswith(_PREFIX)]
    own_lanes = {event.lane for event in trace.events if event.kind is Kind.STEP}
    gloo_lanes = {
        event.lane for event in trace.events if event.name.startswith("gloo:")
    } - own_lanes
    moments: list[Allocation | Event] = [*trace.allocations, *calls]
    moments.sort(key=lambda one: one.end_ns if isinstance(one, Event) else one.at_ns)
    live: dict[int, Allocation] = {}
    kept = []
    for one in moments:
        if isinstance(one, Event):
            for block in _take_sent(live, one):
                kept.append(
                    Allocation(one.end_ns, -block.size_bytes, one.lane, False, block.address)
                )
        elif one.on_device or not one.address:
            kept.append(one)
        elif one.size_bytes < 0:
            kept += [one] if live.pop(one.address, None) else []
        elif one.lane not in gloo_lanes:
            live[one.address] = one
            kept.append(one)
    trace.allocations = kept


def _take_sent(live: dict[int, Allocation], call: Event) -> list[Allocation]:
    """Its arguments, and the buffers that it made for itself."""
    addresses = [int(one) for one in call.name.removeprefix(_PREFIX).split()]
    for block in reversed(live.values()):
        if block.at_ns < call.start_ns:
            break
        addresses.append(block.address)
    return [live.pop(address) for address in dict.fromkeys(addresses) if address in live]


_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": (
        *("allgather_", "allgather_coalesced_"),
        *("_allgather_base_", "allgather_into_tensor_coalesced_"),
    ),
    "reduce_scatter": (
        *("reduce_scatter_", "_reduce_scatter_base_"),
        "reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "barrier": ("barrier", "monitored_barrier_"),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}
# Every call passes this key last, after any tensor subclass or mode has had its say.
_KEY = torch._C.DispatchKey.BackendSelect
_BACKENDS = torch._C._dispatch_keyset_full_after(_KEY)


def process_group_backend() -> str | None:
    """Such as "gloo" or "fake". None where there is no process group."""
    return str(dist.get_backend()) if dist.is_available() and dist.is_initialized() else None


@contextmanager
def marking_collectives() -> Iterator[None]:
    if process_group_backend() is None:
        yield
        return
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for kind, names in _OPERATORS.items():
            for name in names:
                kernel = functools.partial(_mark, kind, getattr(torch.ops.c10d, name).default)
                library.impl(name, kernel, _KEY.name, with_keyset=True)
        yield


def _mark(kind: str, operator: Any, keys: Any, *args: Any) -> Any:
    boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    group, sides = dist.ProcessGroup.unbox(boxed), [list(_tensors(arg)) for arg in args]
    # The larger side, as nccl-tests has it: all that is gathered, or all that is scattered.
    size_bytes = max(sum(tensor.nbytes for tensor in side) for side in sides) * (kind != "barrier")
    with record_function(CollectiveMark(kind, group.size(), size_bytes).label):
        pass
    on_cpu = [
        tensor.untyped_storage().data_ptr() for side in sides for tensor in side if tensor.is_cpu
    ]
    has_threads = on_cpu and process_group_backend() != "fake"
    with record_function(sent_label(on_cpu)) if has_threads else nullcontext():
        return operator.redispatch(keys & _BACKENDS, *args)


def mark_unsent(operator: Any, args: Sequence[Any], result: Any) -> None:
    """For tensors without data, whose collectives end before they reach a kernel."""
    namespace, _, name = operator.name().partition("::")
    if namespace == "c10d":
        kind = next((kind for kind, names in _OPERATORS.items() if name in names), None)
        boxed = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(boxed[0]) if kind else None
    elif namespace in ("_c10d_functional", "_dtensor"):
        name = name.replace("shard_dim_alltoall", "all_to_all").removeprefix("i")
        kind = next((kind for kind in _OPERATORS if name.startswith(kind)), None)
        group = args[-1] if kind else None
        if isinstance(group, str):
            group = torch._C._distributed_c10d._resolve_process_group(cast(Any, group))
    else:
        return
    if kind and group:
        size_bytes = max(
            sum(tensor.nbytes for tensor in _tensors(side)) for side in (*args, result)
        )
        with record_function(
            CollectiveMark(kind, group.size(), size_bytes * (kind != "barrier")).label
        ):
            pass


def _tensors(argument: object) -> Iterator[torch.Tensor]:
    if isinstance(argument, list):
        for one in argument:
            yield from _tensors(one)
    elif isinstance(argument, torch.Tensor):
        yield from (argument._values(), argument._indices()) if argument.is_sparse else [argument]
