"""NVIDIA and AMD GPUs, which torch both calls "cuda"."""

from __future__ import annotations

from pytest_opprof.record.devices.accelerator import Accelerator
from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.trace.model import Kind, Trace


class Cuda(Accelerator):
    def _cannot_tell(self, trace: Trace) -> bool:
        # A working profiler records at least our own calls to synchronize().
        if any(event.kind is Kind.LAUNCH for event in trace.events):
            return False
        raise Unmeasurable(
            "the profiler recorded nothing from the GPU. Its tracing library may lack "
            'privileges or be taken by another tool; for a CPU test, set device="cpu"'
        )
