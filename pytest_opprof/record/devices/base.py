"""What recording needs from a device. The CPU is the plain case."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from pytest_opprof.record.process_state import resident_bytes
from pytest_opprof.record.torch_private import profiler
from pytest_opprof.record.torch_private.kineto_events import read_profile, with_exportable_stacks
from pytest_opprof.traces.events import Trace


def beyond_the_cache_bytes() -> int:
    """More than any last-level cache that one core or one GPU can fill. An MI300X has 256 MiB."""
    return 1 << 30 if torch.version.hip else 256 << 20


class Device:
    type = "cpu"
    #: The profiler reports this device's kernels, so `time_us` is its busy time.
    has_kernels = False
    #: Its allocator tells the profiler of every block, so that no report means no block.
    reports_memory = True

    def __init__(self) -> None:
        self._scratch: torch.Tensor | None = None

    @property
    def torch_name(self) -> str:
        return self.type

    @property
    def model(self) -> str:
        return ""

    @property
    def lock_name(self) -> str:
        """The same in every process that uses this physical device."""
        return self.type

    @property
    def activities(self) -> list[Any]:
        return [profiler.ACTIVITIES["CPU"]]

    def profile(
        self, schedule: Mapping[str, int], options: Mapping[str, Any], ready: Callable[[Any], None]
    ) -> AbstractContextManager[Any]:
        """A profiler with a `step()`, which it passes to `ready` after each cycle."""
        return profiler.profile(
            activities=self.activities,
            schedule=profiler.schedule(**schedule),
            **{**with_exportable_stacks(options), "on_trace_ready": ready},
        )

    def read(self, profile: Any) -> Trace:
        """The cycle that has just finished."""
        return read_profile(profile)

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def launch_spare_kernels(self, count: int) -> None:
        """Tiny ones, for a profiler that loses its first few."""

    def held_bytes(self) -> int:
        return resident_bytes() + self.allocated_bytes()

    def allocated_bytes(self) -> int:
        """This process's, on an accelerator."""
        return 0

    def free_bytes(self) -> int | None:
        return None

    def made_current(self) -> AbstractContextManager[object]:
        """Stopping a profile synchronises the current device, and so would open another one."""
        return nullcontext()

    def clock_mhz(self) -> int | None:
        return None

    def flush_cache(self) -> None:
        if self._scratch is None:
            with torch.inference_mode(False):
                self._scratch = torch.zeros(
                    beyond_the_cache_bytes() // 4, dtype=torch.int32, device=self.torch_name
                )
        # Reads as well as writes: a plain fill may bypass the cache.
        self._scratch.add_(1)

    def was_used(self, trace: Trace) -> bool:
        """Whether the profiled steps ran here. Raises Unmeasurable if the trace cannot tell."""
        return True


def profiler_options() -> list[str]:
    """What `perf(profiler={...})` may hold on this version of torch."""
    accepted = inspect.signature(profiler.profile).parameters
    # A post-processing timeout would silently cut the events short.
    return sorted(set(accepted) - {"schedule", "activities", "post_processing_timeout_s"})
