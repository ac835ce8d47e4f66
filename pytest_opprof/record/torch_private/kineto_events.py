"""Turns the profiler's raw events into the trace model.

Raw events are nine times quicker to read than `events()`, and torch's own export can be invalid
JSON. They are undocumented, so this is the only file that touches them.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from pytest_opprof.traces.events import Allocation, Event, Inputs, Kind, Lane, Trace, kind_of

# Kineto calls a runtime function that it does not know "INVALID".
_RUNTIME_CALL = re.compile(r"(cu|cuda|hip|ur|ze[a-z]?)[A-Z]\w*|INVALID")
_CUPTI_OVERHEADS = frozenset(
    {
        *("Unknown", "Unrecognized", "Driver Compiler", "Buffer Flush", "Instrumentation"),
        *("Resource", "Runtime Triggered Module Loading", "Lazy Function Loading"),
        *("Command Buffer Full", "Activity Buffer Request", "UVM Activity Init"),
    }
)


_MOST_LOOKS = (
    200  # a millisecond; a step that is still on real tensors by then is slow, and watched
)


def with_exportable_stacks(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without this private setting, `export_stacks` in a user's handler writes an empty file."""
    if not options.get("with_stack"):
        return options
    return {"experimental_config": torch._C._profiler._ExperimentalConfig(verbose=True), **options}


def all_threads_options() -> dict[str, Any] | None:
    """None where torch cannot. Such a profile has no memory events."""
    try:
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        return None
    return {"experimental_config": config, "profile_memory": False}


def read_profile(profile: Any) -> Trace:
    """The cycle that a `torch.profiler.profile` has just finished."""
    trace = Trace()
    lanes: dict[tuple[bool, int, int], int] = {}
    pending = profile.profiler.kineto_results.events()[::-1]
    while pending:
        raw = pending.pop()  # frees half a kilobyte as it goes
        name = sys.intern(_name(raw))
        on_device = raw.device_type().name != "CPU"
        is_memory = name == "[memory]"
        # A memory event carries the device of its block, but happens on a host thread.
        on_stream = on_device and not is_memory
        key = (on_stream, raw.device_index() if on_stream else 0, raw.device_resource_id())
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = len(trace.lanes)
            trace.lanes.append(_lane(trace, *key))
        if is_memory:
            trace.allocations.append(Allocation(raw.start_ns(), raw.nbytes(), lane, on_device))
            continue
        kind = _kind(raw, name, on_device)
        event = Event(name, kind, lane, raw.start_ns(), raw.duration_ns())
        if kind is Kind.OP:
            event.sequence = raw.sequence_nr()
            event.inputs = _inputs(raw)
        elif kind is Kind.LAUNCH or on_device:
            event.correlation = raw.correlation_id()
        trace.events.append(event)
    if trace.allocations:
        _add_addresses(trace, profile.profiler.kineto_results.experimental_event_tree())
    trace.may_lack_data = getattr(profile, "profile_memory", False) and _may_lack_data(profile)
    return trace


def _may_lack_data(profile: Any) -> bool:
    """Whether one of the first operators took or made a tensor without data."""
    pending = deque(profile.profiler.kineto_results.experimental_event_tree())
    for _ in range(_MOST_LOOKS):
        if not pending:
            break
        node = pending.popleft()
        inputs = getattr(node.extra_fields, "inputs", None) or ()
        on_meta = (str(getattr(argument, "device", "")) == "meta" for argument in inputs)
        if node.name == "PythonSubclass" or any(on_meta) or _made_without_memory(node):
            return True
        pending.extendleft(reversed(node.children))
    return False


def _made_without_memory(node: Any) -> bool:
    """An outermost operator such as `torch.ones` that only made an empty tensor, of no bytes."""
    if node.parent is not None and node.parent.name.startswith("aten::"):
        return False
    inner = node.children or [node]
    return all(call.name.startswith("aten::empty") and not call.children for call in inner)


def _add_addresses(trace: Trace, pending: list[Any]) -> None:
    """Only the event tree has them. Drops the CPU's frees of blocks older than the profile.

    torch reports such a free only if an earlier profile happened to see the address, which would
    make one test's figures depend on the tests before it.
    """
    addresses: dict[tuple[int, int], list[int]] = {}
    while pending:
        node = pending.pop()
        if node.name == "[memory]":
            fields = node.extra_fields
            addresses.setdefault((node.start_time_ns, fields.alloc_size), []).append(fields.ptr)
        else:
            pending += node.children
    live: set[int] = set()
    kept = []
    for block in sorted(trace.allocations, key=lambda allocation: allocation.at_ns):
        block.address = (addresses.get((block.at_ns, block.size_bytes)) or [0]).pop()
        if block.size_bytes > 0:
            live.add(block.address)
        elif block.address in live:
            live.remove(block.address)
        elif block.address and not block.on_device:
            continue
        kept.append(block)
    trace.allocations = kept


def _lane(trace: Trace, on_stream: bool, index: int, resource: int) -> Lane:
    if on_stream:
        return Lane(f"device {index}", f"stream {resource}", on_device=True)
    # Thread ids differ from run to run, so threads are numbered as they appear.
    return Lane("host", f"thread {sum(not lane.on_device for lane in trace.lanes) + 1}")


def _name(raw: Any) -> str:
    try:
        return str(raw.name())
    except UnicodeDecodeError as error:
        return bytes(error.object).decode(errors="replace")


def _kind(raw: Any, name: str, on_device: bool) -> Kind:
    if hasattr(raw, "activity_type") and isinstance(activity := raw.activity_type(), str):
        return kind_of(activity, name)
    # Older torch does not give the category.
    if raw.is_user_annotation():
        return Kind.OTHER if on_device else kind_of("user_annotation", name)
    if on_device:
        if name.endswith(" Sync") or name == "Stream Wait Event":
            return Kind.OTHER
        return {"Memcpy": Kind.COPY, "Memset": Kind.FILL}.get(name[:6], Kind.KERNEL)
    if name in _CUPTI_OVERHEADS:
        return Kind.OTHER
    if _RUNTIME_CALL.fullmatch(name):
        return Kind.LAUNCH
    return Kind.PYTHON if ".py(" in name or name.startswith(("<", "nn.Module: ")) else Kind.OP


def _inputs(raw: Any) -> Inputs | None:
    dtypes = raw.dtypes()
    if not dtypes:
        return None
    structured = "TensorList" in dtypes and hasattr(raw, "structured_input_shapes")
    shapes = raw.structured_input_shapes() if structured else raw.shapes()
    has_scalars = "Scalar" in dtypes or "ScalarList" in dtypes
    scalars = raw.concrete_inputs() if has_scalars else None
    return Inputs(shapes, dtypes, scalars or [None] * len(dtypes))
