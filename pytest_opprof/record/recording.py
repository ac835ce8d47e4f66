"""What each pass has found. It fills its part as steps run, since they can stop at any time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_opprof.model.timing import CompileTime, Timing
from pytest_opprof.model.work import MemoryKind
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.sites import GraphLines, Marked, Place, PythonProfile, PythonTime

OTHER_THREADS, OTHER_PROCESSES = "other threads", "other processes"


@dataclass
class FirstCall:
    trace: Trace | None = None  # of all of it, or of its beginning
    time_us: float | None = None
    imports: list[str] = field(default_factory=list)  # the modules that it was the first to import


@dataclass
class Scheduled:
    cycles: list[Trace] = field(default_factory=list)  # one trace per profiler cycle
    has_memory: bool = True
    has_shapes: bool = True
    has_process_group: bool = False


@dataclass
class Compiled:
    at_steps: list[int] = field(default_factory=list)  # the measured steps that compiled
    recompile_reasons: list[str] = field(default_factory=list)
    beforehand: bool = False
    time: CompileTime | None = None


@dataclass
class Later:
    watched_steps: int = 0
    trace: Trace | None = None  # a longer cycle, taken if steps differ
    from_step: int = 0
    races: bool = False  # each step starts processes, so steps differ by chance and not in a cycle
    may_be_uneven: bool = False  # some of the watched steps were slow
    leak_check: Trace | None = None  # a cycle without shapes, taken if memory grew
    leaks: bool = False
    host_retained_bytes: int | None = None
    host_leaks: list[tuple[Place, int]] = field(default_factory=list)  # with bytes per step

    @property
    def steps_to_see_all(self) -> int:
        """Where steps differ, one alone lacks the operators and the memory of the others."""
        return self.watched_steps if self.trace and not self.races else 1


@dataclass
class Others:
    """Threads and processes that work beside the steps."""

    trace: Trace | None = None  # of all threads; each step in it lasts until they are idle
    threads_known: bool = False  # no other thread worked, or the trace holds what they did
    unseen: str = ""
    unawaited: bool = False


@dataclass
class UsedMemory:
    """The storages that watched steps used, old ones included."""

    peak_bytes: int
    end_bytes: int
    by_kind: dict[MemoryKind, int]  # at that peak
    curve: list[int]


class RegionLimits(NamedTuple):
    tolerance: float | None
    budget_us: float | None


@dataclass
class Timed:
    timing: Timing | None = None
    reference: Timing | None = None  # the other side of a speedup
    warm_steps: int | None = None  # how many it took to become steady
    warm_cycles: list[Trace] = field(default_factory=list)  # for a device's time alone


@dataclass
class Explained:
    sites: Marked | None = None
    graph_lines: list[GraphLines] = field(default_factory=list)
    python: PythonProfile | None = None
    files: set[str] = field(default_factory=set)  # whose code ran in a step
    holders: list[str] = field(default_factory=list)
    lines: list[PythonTime] = field(default_factory=list)
    children: PythonProfile | None = None


@dataclass
class Recording:
    torch_version: str
    unmeasured_reason: str | None = None
    device_absent: bool = False
    too_few_steps: bool = False
    device: str = "cpu"
    device_model: str = ""
    has_kernels: bool = False
    no_data: bool = False  # the step runs on fake or meta tensors
    lock_name: str = "cpu"
    device_bytes: int = 0  # that the test held on an accelerator between its steps
    threads: int = 1
    steps: int = 0
    notes: list[str] = field(default_factory=list)

    first_call: FirstCall = field(default_factory=FirstCall)
    scheduled: Scheduled = field(default_factory=Scheduled)
    compiled: Compiled = field(default_factory=Compiled)
    later: Later = field(default_factory=Later)
    others: Others = field(default_factory=Others)
    memory: UsedMemory | None = None
    regions: dict[str, RegionLimits] = field(default_factory=dict)  # of `opprof.region`
    timed: Timed = field(default_factory=Timed)
    explained: Explained = field(default_factory=Explained)
