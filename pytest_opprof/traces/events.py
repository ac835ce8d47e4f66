"""One model for a live profile and for a trace file. Times are integer nanoseconds."""

from __future__ import annotations

import enum
from typing import Any

from msgspec import Struct

from pytest_opprof.traces import labels


class Kind(enum.Enum):
    STEP = "step"
    REGION = "region"  # a user's label: record_function or opprof.region
    OP = "op"
    PYTHON = "python"
    LAUNCH = "launch"  # any runtime or driver call on the host
    KERNEL = "kernel"
    COPY = "copy"
    FILL = "fill"
    COLLECTIVE = "collective"  # communication that is no kernel, as on Ascend
    OTHER = "other"

    __hash__ = object.__hash__  # Enum's own is Python code, and shows in a large trace's time


DEVICE_WORK = frozenset({Kind.KERNEL, Kind.COPY, Kind.FILL})


class Lane(Struct, frozen=True):
    """A host thread, a device stream or a core."""

    process: str
    name: str
    on_device: bool = False

    @property
    def title(self) -> str:
        return f"{self.process}/{self.name}"


class Inputs(Struct, gc=False):
    """An operator's positional arguments, in three parallel lists."""

    # [] for a non-tensor or a scalar tensor; a list of shapes for a list of tensors.
    shapes: list[Any]
    # As the profiler spells them: "float", "c10::BFloat16", "Scalar", "TensorList", "".
    dtypes: list[str]
    # Numbers, booleans and lists of them. None for anything else, and where not recorded.
    scalars: list[Any]


class Event(Struct, gc=False):
    name: str
    kind: Kind
    lane: int  # index into Trace.lanes
    start_ns: int
    dur_ns: int
    # Shared by device rows and their launch, or their step where a file has no launches. 0 is none.
    correlation: int = 0
    inputs: Inputs | None = None
    # Autograd's number, shared by a forward operator and its backward node.
    sequence: int = -1
    # Further details. An operator's hold its site, once that is known.
    args: dict[str, Any] | None = None
    # When the tasks that this one depends on had all finished, where the trace says.
    ready_ns: int | None = None

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.dur_ns


class Allocation(Struct, gc=False):
    at_ns: int
    size_bytes: int  # negative for a free
    lane: int
    on_device: bool = False
    address: int = 0  # 0 is unknown


class Trace(Struct):
    lanes: list[Lane] = []
    events: list[Event] = []  # in no particular order
    allocations: list[Allocation] = []
    device: str = "cpu"  # the device type: "cpu", "cuda", "npu", ...
    device_model: str = ""
    notes: list[str] = []  # what was left out or repaired, in plain words
    lanes_are_cores: bool = False  # and not streams, which share the device's cores
    has_all_detail: bool = True  # no operator, Python call or memory event was left out
    damage: str = ""  # why its times may be too low, so that it cannot be compared
    may_be_truncated: bool = False
    may_lack_data: bool = (
        False  # of a live profile: it has meta tensors, or a subclass that may be fake
    )
    steps_apart: bool = False  # the time between steps is the recorder's own


_KNOWN = {
    "double": ("float64", 8),
    "float": ("float32", 4),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    **dict.fromkeys(("long int", "long", "long long"), ("int64", 8)),
    "int": ("int32", 4),
    **dict.fromkeys(("short int", "short"), ("int16", 2)),
    "signed char": ("int8", 1),
}


def describe_dtype(recorded: str) -> tuple[str, int]:
    """Its usual name, and the bytes of one element. Any other, such as a bool, has one byte."""
    return _KNOWN.get(recorded, ("float8" if "Float8" in recorded else recorded, 1))


# These backends communicate on host threads, where torch labels each collective.
HOST_COLLECTIVES = ("gloo:", "mpi:")

_KINDS = {
    "cpu_op": Kind.OP,
    "operator": Kind.OP,
    "user_annotation": Kind.REGION,
    "python_function": Kind.PYTHON,
    "runtime": Kind.LAUNCH,
    "kernel": Kind.KERNEL,
    "hpu_op": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "memcpy": Kind.COPY,
    "gpu_memset": Kind.FILL,
    "memset": Kind.FILL,
    "collective": Kind.COLLECTIVE,
}


def kind_of(category: str, name: str) -> Kind:
    if category.endswith(("_runtime", "_driver")):
        return Kind.LAUNCH
    if category == "mtia_ccp_events":  # only the name tells work from waiting
        if name.startswith("event_"):
            return Kind.OTHER
        return Kind.COPY if name == "dma_request" else Kind.KERNEL
    kind = _KINDS.get(category.lower(), Kind.OTHER)
    if kind in (Kind.OP, Kind.REGION) and name.startswith(labels.PROFILER_STEP):
        return Kind.STEP
    return kind
