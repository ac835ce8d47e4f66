"""Runs steps with NVTX or ITT ranges, for Nsight Systems and VTune to record."""

from __future__ import annotations

import torch
from torch.profiler import record_function

from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.plan import Plan, Unmeasurable
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.profiler.scheduled import OTHER_PROFILER
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.trace import labels

__tracebackhide__ = True


def emit_ranges(plan: Plan, stepper: Stepper, device: Device, guard: ProfilerGuard) -> Steps[None]:
    """In steps of their own, because torch cannot emit ranges and profile at once."""
    if guard.running:
        raise Unmeasurable(OTHER_PROFILER)
    if not (torch.cuda if plan.ranges == "nvtx" else torch.profiler.itt).is_available():
        raise Unmeasurable(f"this torch cannot emit {plan.ranges} ranges here; remove ranges=")
    emit = getattr(torch.autograd.profiler, f"emit_{plan.ranges}")
    with emit(record_shapes=True):
        for _ in range(plan.active):
            stepper.prepare()
            with record_function(labels.STEP):
                yield from stepper.run()
                device.synchronize()
