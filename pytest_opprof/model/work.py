"""What one step does, counted. These types are part of the baseline format."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

TABLES = ("ops", "kernels", "regions", "functions", "lines")


class Count(NamedTuple):
    """A count over the profiled steps. Usually all three are equal."""

    low: int
    median: int
    high: int


class Row(Struct, omit_defaults=True):
    """One operator, kernel or region. Figures are per step and include what it calls."""

    name: str
    calls: float
    time_us: float = 0.0  # under the profiler: it explains and never decides. 0 is unknown
    flops: int = 0
    allocated_bytes: int = 0
    peak_bytes: int = 0  # of those, live at the step's peak
    kept_bytes: int = 0  # and live at its end
    syncs: float = 0
    grad: bool = False  # called in grad mode
    shape: str = ""  # of the costliest call's first tensor, such as "[4, 128, 512]"
    dtype: str = ""
    module: str = ""  # such as "blocks.*.attn"
    source: str = ""  # such as "model.py:41"
    code: str = ""  # the text of that line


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
    regions: list[Row] = []
    functions: list[Row] = []  # Python functions, by their own time under cProfile
    lines: list[Row] = []  # of the functions that the test names
    uncounted: list[str] = []  # operators that may do arithmetic and have no FLOP formula
    break_reasons: list[str] = []
    recompile_reasons: list[str] = []
    steps: int = 0  # how many ran in all
    compiled_at: list[int] = []  # the steps by which torch.compile had compiled again
    precompiled: bool = False  # it ran code that was compiled before its first step
    watched_steps: int = 0  # how many later steps were profiled, to see whether steps differ
    series: Series | None = None
    in_threads: dict[str, int] | None = None  # other threads' part of the counts; None is unknown
    unseen: str = ""  # who else worked during the steps, uncounted, such as "other processes"
    unawaited: bool = False  # other threads went on working after a step had ended
    may_be_truncated: bool = False  # the trace file that it was read from
    rounding: dict[str, Rounding] = {}  # by count
    host_leaks: list[Row] = []  # the lines behind host_retained_bytes

    def median(self, count: str) -> int | None:
        found = self.counts.get(count)
        return None if found is None else found.median

    def without_times(self) -> Work:
        """What holds on any machine. Python's tables are nothing but times."""
        untimed = {
            table: [replace(row, time_us=0.0) for row in getattr(self, table)]
            for table in ("ops", "kernels", "regions")
        }
        return replace(self, functions=[], lines=[], **untimed)
