"""The text of a failure."""

from __future__ import annotations

import shlex

from pytest_opprof.analysis.culprits import Culprit
from pytest_opprof.analysis.units import format_bytes, format_flops, format_us, plural
from pytest_opprof.judge.result import Result
from pytest_opprof.report.anchor import anchor

_SHOWN_CULPRITS = 3


def headline(result: Result) -> str:
    name = "" if result.name is None else f"{result.name}: "
    conditions = f"; {result.conditions}" if result.work is not None else ""
    return f"{result.verdict}: {name}{result.reason}{conditions}"


def failure_message(result: Result, report_path: str, update_command: str | None) -> str:
    lines = [describe_culprit(culprit) for culprit in result.culprits[:_SHOWN_CULPRITS]]
    if not lines and result.verdict == "over_budget" and result.work and result.work.ops:
        longest = (f"{row.name} {format_us(row.time_us)}" for row in result.work.ops[:3])
        lines.append(f"longest under the profiler: {', '.join(longest)}")
    lines += result.notes
    last = f"report: {report_path}#{anchor(result.test, result.name)}"
    if result.verdict == "regressed" and update_command:
        last += f"    accept: {update_command}"
    return "\n  ".join([headline(result), *lines, last])


def update_command(flags: list[str], tests: list[str]) -> str:
    return shlex.join(["pytest", "--opprof-update", *flags, *tests])


def describe_culprit(culprit: Culprit) -> str:
    row, old, new = culprit.row, culprit.old, culprit.new
    parts = [" ".join(filter(None, (row.name, row.shape)))]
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
    if place := " in ".join(filter(None, (row.source, row.module))):
        parts.append(place)
    return "   ".join(parts)
