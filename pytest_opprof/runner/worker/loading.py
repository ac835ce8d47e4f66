"""`opprof.load`: a measurement from a trace that another tool recorded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_opprof.analysis.work.counting import IncompleteProfile
from pytest_opprof.analysis.work.flops import FormulaError
from pytest_opprof.analysis.work.imported import count_trace
from pytest_opprof.model.record import Conditions, Record
from pytest_opprof.model.work import Work
from pytest_opprof.record.recorder import empty_recording
from pytest_opprof.runner.worker.measured import Measured, add_counts, add_times, pack_for_report
from pytest_opprof.store.machine import describe_environment
from pytest_opprof.trace.readers import BadTrace, read_trace


def from_trace_file(
    name: str | None, path: Path, lanes: Sequence[str], *, work_only: bool
) -> Measured:
    torch_version = empty_recording().torch_version
    conditions = Conditions("cpu", None, work_only=work_only)
    record = Record(name, conditions, describe_environment("", torch_version), Work({}))
    measured = Measured(record, from_file=True)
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
    if not work_only:
        record.samples = [timing]
        add_times(measured)
    return measured
