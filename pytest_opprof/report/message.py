"""The text of a failure, for the terminal and for an annotation on GitHub."""

from __future__ import annotations

import hashlib
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.judge.result import Result
from pytest_opprof.model.metrics import METRICS, STEP_TIMES, row_field
from pytest_opprof.model.units import (
    format_bytes,
    format_change,
    format_flops,
    format_metric,
    format_rate,
    format_us,
    plural,
    printable,
)
from pytest_opprof.model.work import FusedLine, Row
from pytest_opprof.report.terminal import describe_reference
from pytest_opprof.report.wrapping import fit_to_width

_MAX_READABLE_CHARS = 48


def anchor(test: str, name: str | None) -> str:
    """Such as `test_block-3fa2c1`. The hash tells apart tests that read the same."""
    path, _, parameters = test.partition("[")
    function = re.split(r"::|[/\\]", path)[-1]
    # A parameter or name that holds a path would put somebody's folders in the address.
    details = [text for text in (parameters, name or "") if not re.search(r"[/\\]", text)]
    words = re.findall(r"\w+", " ".join([function, *details]), flags=re.ASCII)
    readable = "-".join(words)[:_MAX_READABLE_CHARS].rstrip("-") or "test"
    digest = hashlib.sha256(ascii((test, name)).encode()).hexdigest()
    return f"{readable}-{digest[:6]}"


_SHOWN_CULPRITS = 3
_MOST_NAME_CHARS = 95  # with its indent and dots, a line of 100
_MOST_FUSED = 4
_MOST_PARTS = 8


def headline(result: Result) -> str:
    name = "" if result.name is None or result.metric == "growth" else f"{result.name}: "
    return f"{result.verdict}: {name}{result.reason}"


def explanation(result: Result) -> list[str]:
    """One fact each: what decided, the cause from the general to the particular, and any notes."""
    culprits = list(map(describe_culprit, result.culprits[: shown_culprits(result)]))
    if not (culprits or result.causes):
        culprits = _describe_largest(result)
    if share := result.share_explained:  # 0 means that the operators' own times were too noisy
        more = len(result.culprits) - shown_culprits(result)
        which = "this accounts" if len(result.culprits) == 1 else "these account"
        which = f"with {more} more in the report, these account" if more else which
        culprits.append(f"{which} for {share:.0%} of the {_slowdown(result)}")
    lines = [headline(result), *result.causes, *culprits, *result.further_reasons]
    return [printable(line) for line in (*lines, *_describe_times(result), *result.notes)]


def _slowdown(result: Result) -> str:
    """On a device, the first line may give busy time although wall time grew by more."""
    wall_by_us = (result.wall_us or 0) - (result.baseline_wall_us or 0)
    is_other_time = result.metric != "wall_us" and result.time_us != result.wall_us
    by_wall = is_other_time and math.isclose(wall_by_us, result.slower_by_us)
    return f"+{format_us(result.slower_by_us)}{' in wall time' * by_wall}"


def _describe_times(result: Result) -> Iterator[str]:
    """Those that no reason has given."""
    said = {result.metric, *result.regressed}
    if result.parts and result.time_us and said.isdisjoint(STEP_TIMES):
        yield f"the whole step: {_against(result.time_us, result.baseline_us, result.change)}"
    for part in result.parts[:_MOST_PARTS]:
        if part.metric not in said:
            figures = _against(part.time_us, part.baseline_us, part.change)
            only_reported = ", only reported" if part.change and part.tolerance is None else ""
            yield f"{METRICS[part.metric].words}: {figures}{only_reported}"
    if rate := result.items_per_s:
        yield f"{format_rate(rate)} items/s"


def _against(time_us: float, baseline_us: float | None, change: float | None) -> str:
    if baseline_us is None or change is None:
        return format_us(time_us)
    return f"{format_us(time_us)}, was {format_us(baseline_us)} ({format_change(change)})"


def shown_culprits(result: Result) -> int:
    """A list of what made a step slower ends before the first thing that made it faster."""
    first = result.culprits[:_SHOWN_CULPRITS]
    gains = (
        n
        for n, culprit in enumerate(first)
        if n and result.slower_by_us and culprit.clear_delta_us < 0
    )
    return next(gains, len(first))


def failure_message(result: Result, report_path: str, update_command: str | None) -> str:
    first, *lines = explanation(result)
    if result.work is not None:
        lines.append(f"measured on {result.conditions}")
    if reference := describe_reference(result):
        lines.append(f"time compared with {reference}")
    lines.append(f"report: {report_path}#{anchor(result.test, result.name)}")
    if result.verdict == "regressed" and update_command:
        lines.append(f"if this is intended, accept: {update_command}")
    fitted = (fitting for line in lines for fitting in fit_to_width(line, "  "))
    return "\n".join([*fit_to_width(first), *fitted])


def largest_in_budget(result: Result) -> list[Row]:
    """The rows that use most of a broken budget, where rows add up to its figure."""
    work, metric = result.work, result.metric
    has_rows = row_field(metric) or metric in (*STEP_TIMES, "speedup")
    if result.verdict != "over_budget" or not (work and has_rows):
        return []
    field = row_field(metric) or "time_us"
    table = work.collectives if metric == "collectives" else work.ops or work.kernels
    return sorted((row for row in table if getattr(row, field)), key=lambda r: -getattr(r, field))


def _describe_largest(result: Result) -> list[str]:
    if result.verdict == "over_budget" and result.metric == "graph_breaks" and result.work:
        return [f"graph break: {reason}" for reason in result.work.break_reasons]
    field = row_field(result.metric) or "time_us"
    unit = {"calls": " calls", "syncs": " syncs"}.get(field, "")
    amounts = (
        (row, format_metric(field, getattr(row, field)) + unit)
        for row in largest_in_budget(result)[:_SHOWN_CULPRITS]
    )
    return ["   ".join(filter(None, (_title(r), text, describe_place(r)))) for r, text in amounts]


def _title(row: Row) -> str:
    name = row.name if len(row.name) <= _MOST_NAME_CHARS else f"{row.name[:_MOST_NAME_CHARS]}..."
    return f"{name} {row.shape}".rstrip()


def describe_place(row: Row) -> str:
    if row.python_calls:  # a function, whose module is its package
        own = [frame.source for frame in row.path if not frame.source.startswith(f"{row.module}/")]
        return " from ".join([row.source, *own[:1]]) if row.module else row.source
    if row.fused:
        return _describe_fused(row.fused)
    module = f"module {row.module}" if row.module.replace(".", "").isdecimal() else row.module
    place = " in ".join(filter(None, (row.innermost.source, module)))
    return f"{place}, from {row.source}" if row.source != row.innermost.source else place


def _describe_fused(fused: Sequence[FusedLine]) -> str:
    def some(texts: Iterable[str]) -> str:
        names = [text for text in dict.fromkeys(texts) if text]
        more = f" and {len(names) - _MOST_FUSED} more" if len(names) > _MOST_FUSED else ""
        return ", ".join(names[:_MOST_FUSED]) + more

    lines, modules = some(line.source for line in fused), some(line.module for line in fused)
    return " in ".join(filter(None, (lines, modules)))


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
    parts += culprit.changed_arguments[:2]
    if (calls := culprit.delta("python_calls")) and old and old.python_calls:
        parts.append(f"{calls:+,.0f} Python calls")
    elif calls:
        parts.append(f"{row.python_calls:,} Python call{'s' * (row.python_calls != 1)}")
    for delta, show in (
        (culprit.clear_delta_us, format_us),
        (culprit.delta("allocated_bytes"), format_bytes),
        (culprit.delta("message_bytes"), format_bytes),
        (culprit.delta("flops"), format_flops),
    ):
        if delta:
            parts.append(("+" if delta > 0 else "") + show(delta))
    if not culprit.delta("allocated_bytes"):
        for field, words in (("kept_bytes", "kept"), ("peak_bytes", "at the peak")):
            if culprit.delta(field) > 0:
                parts.append(f"+{format_bytes(culprit.delta(field))} {words}")
                break
    if place := describe_place(row):
        parts.append(place)
    return "   ".join(parts)


_IN_MESSAGE = "%\r\n"
_IN_PROPERTY = _IN_MESSAGE + ":,"


def annotation(result: Result, test_line: int | None, root: Path, workspace: Path) -> str:
    """Sources are relative to `root`, and GitHub wants them relative to `workspace`."""
    places = [
        culprit.new.source.rpartition(":")[::2] for culprit in result.culprits[:3] if culprit.new
    ]
    places.append((result.test.partition("::")[0], str(test_line or 1)))
    properties = {"title": f"{result.verdict}: {result.label}"}
    for file, line in places:
        if file and (path := root / file).is_file() and path.is_relative_to(workspace):
            properties = {
                "file": path.relative_to(workspace).as_posix(),
                "line": line,
                **properties,
            }
            break
    listed = ",".join(f"{key}={_escape(value, _IN_PROPERTY)}" for key, value in properties.items())
    message = "\n".join(explanation(result))
    return f"::error {listed}::" + _escape(message, _IN_MESSAGE)


def _escape(text: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in text)
