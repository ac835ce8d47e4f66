"""What one step does, counted. These types are part of the baseline format."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.model.timing import CompileTime, median_compile

TABLES = (
    "ops",
    "kernels",
    "collectives",
    "regions",
    "functions",
    "lines",
    "compiled_lines",
    "children",
)
BUSIEST_FUNCTIONS = 20  # listed for their calls, and as many for their time
_PROFILING_US = 20  # ample for what the profiler adds to a call, with its inner operators
_MOST_IN_OPERATORS = 0.9  # of a step, since Python needs some time to call them


MemoryKind = Literal["parameters", "gradients", "optimizer_state", "activations", "other"]
MEMORY_KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)


class Count(NamedTuple):
    """A count over the profiled steps. Usually all three are equal."""

    low: int
    median: int
    high: int


class Frame(NamedTuple):
    """A function on the way to an operator, at the line that it had reached."""

    function: str
    source: str  # such as "model.py:41"; a baseline keeps only the file
    code: str = ""


class FusedLine(NamedTuple):
    """One of the lines that went into a generated kernel."""

    source: str
    module: str


def file_of(source: str) -> str:
    return re.sub(r":\d+$", "", source)


class Row(Struct, omit_defaults=True):
    """One operator, kernel or region. Figures are per step and include what it calls."""

    name: str
    calls: float
    time_us: float = 0.0  # under the profiler: it explains and never decides. 0 is unknown
    flops: int = 0
    allocated_bytes: int = 0
    peak_bytes: int = 0  # of those, live at the step's peak
    kept_bytes: int = 0  # and live at its end
    message_bytes: int = 0  # of a collective
    syncs: float = 0
    grad: bool = False  # called in grad mode
    shape: str = ""  # of the costliest call's first tensor, such as "[4, 128, 512]"
    dtype: str = ""
    module: str = ""  # such as "blocks.*.attn"
    source: str = ""  # such as "model.py:41"
    code: str = ""  # the text of that line
    library: Frame | None = None  # the innermost line in an installed package, below `source`
    path: tuple[Frame, ...] = ()  # outermost first, without torch's and Python's own functions
    arguments: dict[str, str] = {}  # those that decide how it runs, such as a mask
    noise_us: float = 0.0  # how far its time varied between steps
    python_calls: int = 0  # of a function: its own, and those of torch's and Python's helpers
    compiled: Literal["", "generated", "external"] = ""  # of a call in one of Inductor's graphs
    fused: tuple[FusedLine, ...] = ()  # of a generated kernel, as far as they are known

    @property
    def innermost(self) -> Frame:
        return self.library or Frame("", self.source, self.code)


class Series(Struct):
    """The counts of consecutive steps, where steps differ."""

    first_step: int
    counts: dict[str, list[int]]  # memory that a step gives back is negative
    scheduled: dict[str, Count] = {}  # what the schedule's few steps alone gave


class Rounding(NamedTuple):
    """CUDA's allocator may hand over a cached block that is larger than was asked for."""

    large_blocks: int
    most_bytes: int


class Work(Struct, omit_defaults=True):
    counts: dict[str, Count]  # by metric; one that could not be counted is absent
    ops: list[Row] = []  # the operators that the user's code called, not their inner ones
    kernels: list[Row] = []
    collectives: list[Row] = []  # named by kind and group size
    regions: list[Row] = []
    functions: list[Row] = []  # Python functions, by their own time under cProfile
    lines: list[Row] = []  # of the functions that the test names
    children: list[Row] = []  # the imports and functions of processes that a step starts
    uncounted: list[str] = []  # operators that may do arithmetic and have no FLOP formula
    break_reasons: list[str] = []
    recompile_reasons: list[str] = []
    steps: int = 0  # how many ran in all
    items: float = 0  # that each processed, if the test says or a stream shows
    compiled_at: list[int] = []  # the steps by which torch.compile had compiled again
    precompiled: bool = False  # it ran code that was compiled before its first step
    watched_steps: int = 0  # how many later steps were profiled, to see whether steps differ
    series: Series | None = None
    in_threads: dict[str, int] | None = None  # other threads' part of the counts; None is unknown
    unseen: str = ""  # who else worked during the steps, uncounted, such as "other processes"
    unawaited: bool = False  # other threads went on working after a step had ended
    may_be_truncated: bool = False  # the trace file that it was read from
    bytes_by_kind: dict[MemoryKind, int] = {}  # they add up to total_bytes
    memory_curve: list[int] = []  # from the step's start to its end, in percent of total_bytes
    checkpoints: list[str] = []  # who calls torch's activation checkpointing, with the line
    holders: list[str] = []  # what keeps retained memory alive, such as "Metric.preds"
    profiled_us: float = 0.0  # a step under the profiler, which the rows' times are parts of
    traced_us: float = 0.0  # the same under cProfile, for the functions
    rounding: dict[str, Rounding] = {}  # by count
    host_leaks: list[Row] = []  # the lines behind host_retained_bytes
    compiled_lines: list[Row] = []  # the lines that were compiled; their calls are of operators
    compiled_bytes: int = 0  # of the tensors that compiled kernels take and return
    compile_time: CompileTime | None = None  # in this process, with the caches as they were
    cold_compiles: list[CompileTime] = []  # each in a process of its own, with empty caches

    def median(self, count: str) -> int | None:
        found = self.counts.get(count)
        return None if found is None else found.median

    @property
    def typical_compile(self) -> CompileTime | None:
        """The median cold compilation, if there were any."""
        return median_compile(self.cold_compiles) if self.cold_compiles else self.compile_time

    def compile_like(self, other: Work) -> CompileTime | None:
        """The compilation that can be set beside the other's typical one."""
        if other.cold_compiles:
            return median_compile(self.cold_compiles) if self.cold_compiles else None
        own, theirs = self.compile_time, other.compile_time
        return own if own and theirs and own.caches == theirs.caches else None

    @property
    def ran_compiled(self) -> bool:
        return any(row.name == "Torch-Compiled Region" for row in self.ops)

    def without_times(self) -> Work:
        """What holds on any machine."""
        untimed = {
            table: [replace(row, time_us=0.0, noise_us=0.0) for row in getattr(self, table)]
            for table in ("ops", "kernels", "regions", "functions")
        }
        # Some functions are listed only for their time.
        untimed["functions"].sort(key=lambda row: (-row.python_calls, row.name))
        untimed["functions"] = [row for row in untimed["functions"] if row.python_calls]
        del untimed["functions"][BUSIEST_FUNCTIONS:]
        work = replace(self, lines=[], children=[], profiled_us=0.0, traced_us=0.0, **untimed)
        return replace(work, compile_time=None, cold_compiles=[])

    def scaled_to(self, step_us: float) -> Work:
        """With times as they would be in an unprofiled step of that length."""

        def scaled(rows: list[Row], whole_us: float) -> list[Row]:
            factor = step_us / (whole_us or max(step_us, sum(row.time_us for row in rows)))
            return [
                replace(row, time_us=row.time_us * factor, noise_us=row.noise_us * factor)
                for row in rows
            ]

        functions = scaled(self.functions, self.traced_us)
        if self.kernels:  # a device's times need no scaling
            return replace(self, functions=functions)
        # On a busy machine every profiled step stalls somewhere. A row has the least of its times
        # and so escapes that, and must not shrink as if it had its share of the stalls.
        own_us = max(step_us, sum(row.time_us for row in self.ops) / _MOST_IN_OPERATORS)
        unstalled_us = own_us + _PROFILING_US * sum(row.calls for row in self.ops)
        whole_us = min(self.profiled_us, unstalled_us)
        regions_stalled = any(row.time_us > whole_us for row in self.regions)
        regions = scaled(self.regions, self.profiled_us if regions_stalled else whole_us)
        return replace(self, ops=scaled(self.ops, whole_us), regions=regions, functions=functions)
