"""What to record, and what came of it. Free of torch, so that settings can be checked early."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_opprof.model.timing import CompileTime, Timing
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.sites import GraphLines, Marked, Place, PythonProfile, PythonTime

OTHER_THREADS = "other threads"
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
#: In a process that compiles with an empty cache, this names the one that pytest itself uses.
USUAL_CACHE_VARIABLE = "OPPROF_USUAL_COMPILE_CACHE"


class Unmeasurable(Exception):
    """There is no honest figure. The message says why and what to do."""


class DeviceAbsent(Unmeasurable):
    """The test names a device that this machine does not have."""


class TooLargeToProfile(Unmeasurable):
    """On the CPU such a step can still be timed."""


@dataclass(frozen=True)
class Plan:
    wait: int = 0
    warmup: int = 1
    active: int = 3
    repeat: int = 1
    skip_first: int = 0
    skip_first_wait: int = 0
    max_steps: int | None = None
    device: str | None = None
    threads: int | None = 1
    cold_cache: bool = False
    ranges: str | None = None
    explain: bool = True
    compile_time: bool = False  # further processes are to compile with empty caches
    may_watch_operators: bool = True  # the step can bear a dispatch mode
    needs_counts: bool = False  # memory and FLOPs, for a budget, however large the step
    count_first_call: bool = True  # under a profiler, which slows it
    lines: Sequence[Callable[..., Any]] = ()
    profiler: Mapping[str, Any] = field(default_factory=dict)

    @property
    def schedule(self) -> dict[str, int]:
        """The arguments of the profiler's `schedule`."""
        names = ["wait", "warmup", "active", "repeat", "skip_first"]
        # Passed only when set, because older profilers lack it.
        names += ["skip_first_wait"] if self.skip_first_wait else []
        return {name: getattr(self, name) for name in names}

    def without_handlers(self) -> Plan:
        """For a further profile: the user's handler and observer get the first alone."""
        once = ("on_trace_ready", "execution_trace_observer")
        return replace(self, profiler={k: v for k, v in self.profiler.items() if k not in once})

    @property
    def scheduled_steps(self) -> int:
        skipped_wait = self.wait if self.skip_first_wait else 0
        cycle = self.wait + self.warmup + self.active
        return self.skip_first + self.repeat * cycle - skipped_wait


@dataclass
class Recording:
    """Filled in as steps run, so that it holds whatever was finished when they stop."""

    device: str = "cpu"
    device_model: str = ""
    has_kernels: bool = False
    has_memory: bool = True
    has_shapes: bool = True
    has_process_group: bool = False
    lock_name: str = "cpu"
    torch_version: str = ""
    threads: int = 1
    cycles: list[Trace] = field(default_factory=list)  # one trace per profiler cycle
    warm_cycles: list[Trace] = field(default_factory=list)  # taken later, for device time alone
    first_call: Trace | None = None  # or its beginning
    first_call_us: float | None = None
    later: Trace | None = None  # a longer cycle, taken if steps differ
    leak_check: Trace | None = None  # one without shapes, taken if memory grew
    leaks: bool = False
    later_from_step: int = 0
    watched_steps: int = 0
    may_be_uneven: bool = False  # some of the watched steps were slow
    host_retained_bytes: int | None = None
    host_leaks: list[tuple[Place, int]] = field(default_factory=list)  # with bytes per step
    all_threads: Trace | None = None  # each step in it lasts until other threads are idle
    threads_known: bool = False  # no other thread worked, or `all_threads` holds what they did
    unseen: str = ""
    unawaited: bool = False
    timing: Timing | None = None
    reference: Timing | None = None  # the other side of a speedup
    steps: int = 0
    warm_steps: int | None = None  # how many it took to become steady
    compiled_at: list[int] = field(default_factory=list)  # measured steps that compiled
    recompile_reasons: list[str] = field(default_factory=list)
    precompiled: bool = False
    compile_time: CompileTime | None = None
    graph_lines: list[GraphLines] = field(default_factory=list)
    sites: Marked | None = None
    python: PythonProfile | None = None
    files: set[str] = field(default_factory=set)  # whose code ran in a step
    holders: list[str] = field(default_factory=list)
    lines: list[PythonTime] = field(default_factory=list)
    unmeasured_reason: str | None = None
    device_absent: bool = False
    notes: list[str] = field(default_factory=list)
