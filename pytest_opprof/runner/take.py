"""One process's take of one measurement: the recording, counted and made fit to send."""

from __future__ import annotations

import operator
from statistics import median
from typing import Any

from msgspec import Struct

from pytest_opprof.analysis.counting import IncompleteProfile, count_work
from pytest_opprof.analysis.flops import FormulaError
from pytest_opprof.analysis.record import Conditions, Record
from pytest_opprof.analysis.work import Count, Work
from pytest_opprof.record.plan import Plan, Recording
from pytest_opprof.store.machine import describe_environment
from pytest_opprof.trace.packing import join, pack
from pytest_opprof.trace.timing import Timing, steps_us


class Take(Struct):
    record: Record  # with this process's one sample, if it was timed
    lock_name: str = "cpu"
    reference: Timing | None = None
    warm_steps: int | None = None
    figures: dict[str, Any] = {}  # what the test may read
    trace: bytes = b""
    problem: str | None = None
    fault: str | None = None
    notes: list[str] = []


def make_take(name: str | None, plan: Plan, recording: Recording, *, work_only: bool) -> Take:
    threads = plan.threads if work_only else recording.threads
    record = Record(
        name,
        Conditions(recording.device, threads, plan.cold_cache, work_only),
        describe_environment(recording.device_model, recording.torch_version),
        Work({}),
        [recording.timing] if recording.timing else [],
    )
    take = Take(record, recording.lock_name, recording.reference, recording.warm_steps)
    take.problem, take.notes = recording.problem, list(recording.notes)
    if recording.cycles:
        take.trace = pack(join(recording.cycles))
    if recording.cycles and not take.problem:
        try:
            _count(take, plan, recording)
        except IncompleteProfile as error:
            take.problem = str(error)
        except FormulaError as error:
            take.fault = str(error)
    if recording.timing and not take.problem:
        for metric in ("time_us", "wall_us"):
            take.figures[metric] = median(steps_us(recording.timing, metric))
        if recording.reference:
            times_us = (
                steps_us(side, "wall_us") for side in (recording.reference, recording.timing)
            )
            take.figures["speedup"] = median(map(operator.truediv, *times_us))
    return take


def _count(take: Take, plan: Plan, recording: Recording) -> None:
    counted = count_work(
        recording.cycles,
        has_kernels=recording.has_kernels,
        has_memory=bool(plan.profiler.get("profile_memory", True)),
        leak_check=recording.leak_check,
    )
    work = take.record.work = counted.work
    work.steps, work.compiled_at = recording.steps, recording.compiled_at
    work.precompiled = recording.precompiled
    work.counts["recompiles"] = Count(*[len(work.compiled_at)] * 3)
    if not plan.profiler.get("record_shapes", True):
        del work.counts["flops"]
    if recording.timing:
        recording.timing.device_us = counted.device_us
    take.notes += counted.notes
    take.figures = {name: count.median for name, count in work.counts.items()}
    take.figures |= {"ops": counted.op_calls, "uncounted": work.uncounted}
