"""What recording needs from a device. The CPU is the plain case."""

from __future__ import annotations

import torch
from torch.profiler import ProfilerActivity

from pytest_opprof.trace.model import Trace

_FLUSH_BYTES = 256 << 20  # larger than any last-level cache that one core or one GPU can fill


class Device:
    type = "cpu"
    #: The profiler reports this device's kernels, so `time_us` is its busy time.
    has_kernels = False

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
    def activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU]

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def flush_cache(self) -> None:
        if self._scratch is None:
            with torch.inference_mode(False):
                self._scratch = torch.zeros(
                    _FLUSH_BYTES // 4, dtype=torch.int32, device=self.torch_name
                )
        # Reads as well as writes: a plain fill may bypass the cache.
        self._scratch.add_(1)

    def was_used(self, trace: Trace) -> bool:
        """Whether the profiled steps ran here. Raises Unmeasurable if the trace cannot tell."""
        return True
