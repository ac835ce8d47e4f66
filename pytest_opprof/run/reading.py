"""Counts what one process recorded, or loaded from a trace file, and makes it fit to send."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from pytest_opprof.baselines.machine import describe_environment
from pytest_opprof.count.attribution import Attributed, attribute, drop_sites
from pytest_opprof.count.calls import is_generated
from pytest_opprof.count.collectives import NO_COLLECTIVES
from pytest_opprof.count.counting import Counted, IncompleteProfile, count_work
from pytest_opprof.count.flops import FormulaError
from pytest_opprof.count.flops.tally import COMPILED_KERNELS, other_runtimes
from pytest_opprof.count.imported import count_trace
from pytest_opprof.count.memory import peak_above_end_bytes, split_by_kind
from pytest_opprof.count.series import (
    add_later_steps,
    add_leak_check,
    add_other_threads,
    describe_cache,
)
from pytest_opprof.lanes.findings import notes_on_cores
from pytest_opprof.model.metrics import REGION, STREAM_TIMES
from pytest_opprof.model.record import Conditions, Record
from pytest_opprof.model.timing import steps_us
from pytest_opprof.model.work import Count, Frame, Row, Work
from pytest_opprof.record.plan import Plan
from pytest_opprof.record.recorder import empty_recording
from pytest_opprof.record.recording import OTHER_THREADS, Recording
from pytest_opprof.record.torch_private.dynamo import dynamo_utils
from pytest_opprof.record.torch_private.inductor import can_track_lines, find_usual_cache
from pytest_opprof.run.measured import Measured
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.packing import join, pack, trim
from pytest_opprof.traces.readers import BadTrace, read_trace
from pytest_opprof.traces.readers.just_written import find_just_written
from pytest_opprof.traces.sites import PythonTime


def from_recording(
    name: str | None, plan: Plan, recording: Recording, *, work_only: bool
) -> Measured:
    work_only |= recording.no_data
    threads = plan.threads if work_only else recording.threads
    record = Record(
        name,
        Conditions(
            recording.device, threads, plan.cold_cache, work_only, no_data=recording.no_data
        ),
        describe_environment(recording.device_model, recording.torch_version),
        Work({}),
        [recording.timed.timing] if recording.timed.timing else [],
    )
    measured = Measured(
        record, recording.lock_name, recording.timed.reference, recording.timed.warm_steps
    )
    measured.unmeasured_reason, measured.notes = recording.unmeasured_reason, list(recording.notes)
    measured.device_absent, measured.too_few_steps = (
        recording.device_absent,
        recording.too_few_steps,
    )
    measured.first_call = recording.first_call.time_us, recording.first_call.imports
    measured.imported_compiler = dynamo_utils() is not None
    measured.fell_to_cpu = plan.device is None and recording.device == "cpu"
    measured.files = [file.encode(errors="replace").decode() for file in recording.explained.files]
    for python in filter(None, (recording.explained.python, recording.explained.children)):
        measured.definitions += [
            definition for definition in python.definitions if definition.filename.isprintable()
        ]
    if recording.scheduled.cycles and not measured.unmeasured_reason:
        try:
            _count(measured, recording)
        except IncompleteProfile as error:
            measured.unmeasured_reason = str(error)
        except FormulaError as error:
            measured.input_error = str(error)
    if recording.scheduled.cycles and not recording.no_data:  # whose timeline would be Python's
        drop_sites(whole := join(recording.scheduled.cycles))
        measured.trace = pack_for_report(whole)
    if recording.timed.timing and not measured.unmeasured_reason:
        add_times(measured)
    if recording.device != "cpu":
        measured.device_bytes = recording.device_bytes + (record.work.median("peak_bytes") or 0)
    return measured


def describe_own_error(error: Exception) -> str:
    """A bug of ours fails the test with its traceback, and must still leave a result."""
    return f"pytest-opprof itself raised {type(error).__name__}; please report the traceback"


def pack_for_report(trace: Trace) -> bytes:
    return pack(trim(trace))


def add_counts(measured: Measured, counted: Counted) -> None:
    work = measured.record.work = counted.work
    measured.notes += counted.notes
    measured.figures |= {name: count.median for name, count in work.counts.items()}
    measured.figures |= {"ops": counted.op_calls, "uncounted": work.uncounted}
    if work.bytes_by_kind:
        measured.figures["bytes_by_kind"] = work.bytes_by_kind


def add_times(measured: Measured) -> None:
    (timing,) = measured.record.samples
    for metric in ("time_us", "wall_us"):
        measured.figures[metric] = median(steps_us(timing, metric))
    parts_us = {metric: median(times_us) for metric, times_us in timing.parts_us.items()}
    measured.figures |= {metric: parts_us[metric] for metric in STREAM_TIMES if metric in parts_us}
    measured.figures["regions"] = {
        metric.removeprefix(REGION): time_us
        for metric, time_us in parts_us.items()
        if metric.startswith(REGION)
    }
    if timing.first_call_us:
        measured.figures["first_call_us"] = timing.first_call_us
    if measured.reference:
        times_us = (steps_us(side, "wall_us") for side in (measured.reference, timing))
        measured.figures["speedup"] = median(map(operator.truediv, *times_us))


def _count(measured: Measured, recording: Recording) -> None:
    traces = [*recording.scheduled.cycles, *filter(None, [recording.later.trace])]
    lines = recording.explained.sites and attribute(
        traces, recording.explained.sites, recording.explained.graph_lines
    )
    seen = {"has_kernels": recording.has_kernels, "has_memory": recording.scheduled.has_memory}
    counted = count_work(recording.scheduled.cycles, **seen)
    work = counted.work
    work.watched_steps = recording.later.watched_steps
    if recording.scheduled.has_process_group:
        work.counts = NO_COLLECTIVES | work.counts
    if recording.later.leak_check and recording.scheduled.has_memory:
        add_leak_check(work, recording.later.leak_check)
    if recording.later.trace:
        add_later_steps(work, recording.later.trace, recording.later.from_step, **seen)
    _add_threads_and_heap(work, recording, counted.notes)
    _add_total_memory(counted, recording)
    work.steps, work.compiled_at = recording.steps, recording.compiled.at_steps
    work.precompiled, work.recompile_reasons = (
        recording.compiled.beforehand,
        recording.compiled.recompile_reasons,
    )
    work.counts["recompiles"] = Count(*[len(work.compiled_at)] * 3)
    _add_compiled(measured, recording, work, lines)
    work.lines, work.holders = _rows(recording.explained.lines), recording.explained.holders
    if python := recording.explained.python:
        work.functions, work.traced_us = _rows(python.functions), python.step_us
        work.counts["python_calls"] = Count(*[python.calls] * 3)
    if children := recording.explained.children:
        work.children = _rows(children.functions)
    work.uncounted = sorted({*work.uncounted, *other_runtimes(recording.explained.files)})
    if not recording.scheduled.has_shapes:
        work.counts.pop("flops", None)
    # DTensor's first call runs each operator at full size too, on tensors that hold no data.
    runs_at_full_size = recording.scheduled.has_process_group or recording.no_data
    if recording.first_call.trace and not runs_at_full_size:
        counted.notes += describe_cache(work, recording.first_call.trace)
    if recording.timed.timing:
        cycles = recording.timed.warm_cycles
        warm = count_work(cycles, has_kernels=True, has_memory=False) if cycles else counted
        recording.timed.timing.device_us = warm.device_us
        for row in warm.regions if recording.has_kernels else ():
            if row.name in recording.regions and row.time_us:
                parts_us = recording.timed.timing.parts_us
                parts_us.setdefault(REGION + row.name, []).append(row.time_us)
    if recording.no_data:
        counted.work = work.without_times()
    add_counts(measured, counted)


def _add_total_memory(counted: Counted, recording: Recording) -> None:
    work, used = counted.work, recording.memory
    if recording.explained.sites:
        work.checkpoints = recording.explained.sites.checkpoints
    if used is None or (peak := work.counts.get("peak_bytes")) is None:
        return
    total_bytes = used.peak_bytes
    if not (recording.no_data or recording.later.trace):
        # Only the allocator sees the memory that an operator uses inside.
        total_bytes = used.end_bytes + peak_above_end_bytes(counted.steps[-1].allocations)
    total_bytes = max(total_bytes, peak.high)
    work.counts["total_bytes"] = Count(*[total_bytes] * 3)
    work.bytes_by_kind, work.memory_curve = split_by_kind(total_bytes, used.by_kind), used.curve


def _add_compiled(
    measured: Measured, recording: Recording, work: Work, lines: Attributed | None
) -> None:
    if not work.ran_compiled:
        return
    if (time := recording.compiled.time) is not None:
        work.compile_time, measured.figures["compile_us"] = time, time.total_us
    if "compiled_kernels" in work.counts:
        measured.compile_cache = find_usual_cache()
    if lines:
        work.compiled_lines = lines.compiled_lines
        measured.lacks_kernel_lines = lines.lacks_kernel_lines and can_track_lines()
        if lines.lacks_kernel_lines and not can_track_lines():
            measured.notes.append("this torch cannot name all the lines in a fused kernel; 2.9 can")
    if "graphs" not in work.counts:
        measured.notes.append("graphs are not counted: torch has no record of compiling them")
    generated = any(is_generated(row.name) for row in work.ops)
    if "compiled_kernels" not in work.counts and (generated or COMPILED_KERNELS in work.uncounted):
        measured.notes.append(
            "compiled kernels are not counted: an older torch and a C++ wrapper hide them"
        )


def _add_threads_and_heap(work: Work, recording: Recording, notes: list[str]) -> None:
    work.in_threads = {} if recording.others.threads_known else None
    work.unseen, work.unawaited = recording.others.unseen, recording.others.unawaited
    trace = recording.others.trace
    counted = trace and add_other_threads(work, trace, has_kernels=recording.has_kernels)
    if work.unseen == OTHER_THREADS and counted:
        work.unseen = ""
    elif work.unseen == OTHER_THREADS:
        notes.append("other threads ran beside the steps, and their work is not counted")
    if work.unawaited and not recording.later.races:  # those threads only feed the processes
        notes.append("other threads go on working after a step ends, and that time is left out")
    if (retained_bytes := recording.later.host_retained_bytes) is not None:
        work.counts["host_retained_bytes"] = Count(*[retained_bytes] * 3)
    work.host_leaks = [
        Row("Python heap", 0, kept_bytes=size_bytes, source=place.source, code=place.code)
        for place, size_bytes in recording.later.host_leaks
    ]


def _rows(times: list[PythonTime]) -> list[Row]:
    return [
        Row(
            function.name,
            function.calls,
            function.time_us,
            module=function.library,
            source=function.source,
            code=function.code,
            path=tuple(Frame(*call[:2]) for call in function.callers),
            noise_us=function.noise_us,
            python_calls=function.python_calls,
        )
        for function in times
    ]


def from_trace_file(
    name: str | None, path: Path, lanes: Sequence[str], *, work_only: bool, since_s: float
) -> Measured:
    torch_version = empty_recording().torch_version
    conditions = Conditions("cpu", None, work_only=work_only)
    record = Record(name, conditions, describe_environment("", torch_version), Work({}))
    measured = Measured(record, from_file=True)
    path, measured.notes = find_just_written(path, since_s)
    try:
        trace = read_trace(path, lanes)
    except BadTrace as error:
        measured.input_error = str(error)
        return measured
    record.conditions = Conditions(trace.device, None, work_only=work_only)
    record.environment = describe_environment(trace.device_model, torch_version)
    measured.trace = pack_for_report(trace)
    try:
        counted, timing = count_trace(trace)
    except IncompleteProfile as error:
        measured.unmeasured_reason = str(error)
        return measured
    except FormulaError as error:
        measured.input_error = str(error)
        return measured
    add_counts(measured, counted)
    figures, findings = notes_on_cores(trace)
    measured.notes += figures + findings
    if not work_only:
        record.samples = [timing]
        add_times(measured)
    return measured
