"""The text of a failure."""

from __future__ import annotations

import shlex

from pytest_opprof.analysis.causes.culprits import Culprit
from pytest_opprof.judge.result import Result
from pytest_opprof.model.metrics import row_field
from pytest_opprof.model.units import (
    format_bytes,
    format_flops,
    format_metric,
    format_us,
    plural,
    printable,
)
from pytest_opprof.model.work import Row, Work
from pytest_opprof.report.anchor import anchor
from pytest_opprof.report.terminal import describe_reference

_SHOWN_CULPRITS = 3
_MOST_NAME_CHARS = 100


def headline(result: Result) -> str:
    name = "" if result.name is None else f"{result.name}: "
    conditions = f"; {result.conditions}" if result.work is not None else ""
    return f"{result.verdict}: {name}{result.reason}{conditions}"


def explanation(result: Result) -> list[str]:
    """The headline, then the cause from the general to the particular, then any notes."""
    lines = [*result.causes, *map(describe_culprit, result.culprits[:_SHOWN_CULPRITS])]
    if (
        not lines
        and result.verdict == "over_budget"
        and result.work
        and result.metric != "first_call_us"
    ):
        lines += _largest(result.work, result.metric)
    return [printable(line) for line in (headline(result), *lines, *result.notes)]


def failure_message(result: Result, report_path: str, update_command: str | None) -> str:
    lines = explanation(result)
    if reference := describe_reference(result):
        lines.append(f"time compared with {reference}")
    last = f"report: {report_path}#{anchor(result.test, result.name)}"
    if result.verdict == "regressed" and update_command:
        last += f"    if this is intended, accept: {update_command}"
    return "\n  ".join([*lines, last])


def _largest(work: Work, metric: str | None) -> list[str]:
    """With no baseline to differ from, the operators that use most of the budget."""
    if metric == "graph_breaks":
        return [f"graph break: {reason}" for reason in work.break_reasons]
    field = row_field(metric) or "time_us"
    rows = sorted(work.ops or work.kernels, key=lambda row: -getattr(row, field))
    unit = {"calls": " calls", "syncs": " syncs"}.get(field, "")
    return [
        "   ".join(filter(None, (_title(row), format_metric(field, amount) + unit, _place(row))))
        for row in rows[:_SHOWN_CULPRITS]
        if (amount := getattr(row, field))
    ]


def _title(row: Row) -> str:
    name = row.name if len(row.name) <= _MOST_NAME_CHARS else f"{row.name[:_MOST_NAME_CHARS]}..."
    return f"{name} {row.shape}".rstrip()


def _place(row: Row) -> str:
    return " in ".join(filter(None, (row.source, row.module)))


def update_command(flags: list[str], tests: list[str]) -> str:
    return shlex.join(["pytest", "--opprof-update", *flags, *tests])


def describe_culprit(culprit: Culprit) -> str:
    row, old, new = culprit.row, culprit.old, culprit.new
    parts = [_title(row)]
    if culprit.delta("calls"):
        parts.append(f"{old.calls if old else 0:g} -> {plural(new.calls if new else 0, 'call')}")
    if old and new and old.shape != new.shape:
        parts.append(f"was {old.shape}")
    if old and new and old.dtype != new.dtype:
        parts.append(f"{old.dtype} -> {new.dtype}")
    for field, show in (
        ("time_us", format_us),
        ("allocated_bytes", format_bytes),
        ("flops", format_flops),
    ):
        if delta := culprit.delta(field):
            parts.append(("+" if delta > 0 else "") + show(delta))
    if not culprit.delta("allocated_bytes"):
        for field, words in (("kept_bytes", "kept"), ("peak_bytes", "at the peak")):
            if culprit.delta(field) > 0:
                parts.append(f"+{format_bytes(culprit.delta(field))} {words}")
                break
    if place := _place(row):
        parts.append(place)
    return "   ".join(parts)
