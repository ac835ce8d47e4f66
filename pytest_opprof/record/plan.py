"""What to record. Free of torch, so that settings can be checked early."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
COMPILE_TAG_VARIABLE = "TORCH_COMPILE_CACHE_KEY_TAG"
#: In a process that compiles with an empty cache, this names the one that pytest itself uses.
USUAL_CACHE_VARIABLE = "OPPROF_USUAL_COMPILE_CACHE"


class Pass(StrEnum):
    """What a process can be asked to find out about a step. `passes.py` runs them in this order."""

    COUNTS = "counts"  # on the profiler's schedule
    LEAKS = "leaks"  # LATER_STEPS includes it
    LATER_STEPS = "later steps"
    TOTAL_MEMORY = "total memory"
    TIME = "time"
    LINES = "lines"


ALL_WORK = frozenset({Pass.COUNTS, Pass.LATER_STEPS, Pass.TOTAL_MEMORY, Pass.LINES})
SCHEDULED_WORK = frozenset({Pass.COUNTS, Pass.LEAKS})
TIME = frozenset({Pass.TIME})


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

    def again_on(self, device_type: str | None) -> Plan:
        """For measuring once more where the first measurement ran. None finds the device anew."""
        keeps_index = self.device and self.device.startswith(device_type or "cpu")
        device = self.device if keeps_index else device_type
        return replace(self.without_handlers(), device=device, ranges=None, count_first_call=False)

    @property
    def scheduled_steps(self) -> int:
        skipped_wait = self.wait if self.skip_first_wait else 0
        cycle = self.wait + self.warmup + self.active
        return self.skip_first + self.repeat * cycle - skipped_wait
