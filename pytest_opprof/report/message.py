"""The text of a failure, for the terminal and for an annotation on GitHub."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_opprof.causes.culprits import Culprit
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
from pytest_opprof.model.work import FusedLine, Row, Work
from pytest_opprof.report.terminal import describe_reference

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
_MOST_NAME_CHARS = 100
_MOST_FUSED = 4


def headline(result: Result) -> str:
    name = "" if result.name is None else f"{result.name}: "
    conditions = f"; {result.conditions}" if result.work is not None else ""
    return f"{result.verdict}: {name}{result.reason}{conditions}"


def explanation(result: Result) -> list[str]:
    """The headline, then the cause from the general to the particular, then any notes."""
    lines = [*result.causes, *map(describe_culprit, result.culprits[: shown_culprits(result)])]
    if (
        not lines
        and result.verdict == "over_budget"
        and result.work
        and result.metric not in ("first_call_us", "compile_us")
    ):
        lines += _largest(result.work, result.metric)
    notes = list(result.notes)
    if share := result.share_explained:  # 0 means that the operators' own times were too noisy
        more = len(result.culprits) - shown_culprits(result)
        which = "this accounts" if len(result.culprits) == 1 else "these account"
        which = f"with {more} more in the report, these account" if more else which
        accounted = f"{which} for {share:.0%} of the +{format_us(result.slower_by_us)}"
        notes[:1] = ["; ".join([accounted, *notes[:1]])]
    return [printable(line) for line in (headline(result), *lines, *notes)]


def shown_culprits(result: Result) -> int:
    """A list of what made a step slower ends before the first thing that made it faster."""
    first = result.culprits[:_SHOWN_CULPRITS]
    gains = (
        n for n, one in enumerate(first) if n and result.slower_by_us and one.clear_delta_us < 0
    )
    return next(gains, len(first))


def failure_message(result: Result, report_path: str, update_command: str | None) -> str:
    lines = explanation(result)
    last = f"report: {report_path}#{anchor(result.test, result.name)}"
    if reference := describe_reference(result):
        last = f"time compared with {reference}    {last}"
    if result.verdict == "regressed" and update_command:
        last += f"    if this is intended, accept: {update_command}"
    return "\n  ".join([*lines, last])


def _largest(work: Work, metric: str | None) -> list[str]:
    """With no baseline to differ from, the operators that use most of the budget."""
    if metric == "graph_breaks":
        return [f"graph break: {reason}" for reason in work.break_reasons]
    field = row_field(metric) or "time_us"
    table = work.collectives if metric == "collectives" else work.ops or work.kernels
    rows = sorted(table, key=lambda row: -getattr(row, field))
    unit = {"calls": " calls", "syncs": " syncs"}.get(field, "")
    return [
        "   ".join(
            filter(None, (_title(row), format_metric(field, amount) + unit, describe_place(row)))
        )
        for row in rows[:_SHOWN_CULPRITS]
        if (amount := getattr(row, field))
    ]


def _title(row: Row) -> str:
    name = row.name if len(row.name) <= _MOST_NAME_CHARS else f"{row.name[:_MOST_NAME_CHARS]}..."
    return f"{name} {row.shape}".rstrip()


def describe_place(row: Row) -> str:
    if row.python_calls:  # a function, whose module is its package
        own = [one.source for one in row.path if not one.source.startswith(f"{row.module}/")]
        return " from ".join([row.source, *own[:1]]) if row.module else row.source
    if row.fused:
        return _describe_fused(row.fused)
    place = " in ".join(filter(None, (row.innermost.source, row.module)))
    return f"{place}, from {row.source}" if row.source != row.innermost.source else place


def _describe_fused(fused: Sequence[FusedLine]) -> str:
    def some(texts: Iterable[str]) -> str:
        names = [text for text in dict.fromkeys(texts) if text]
        more = f" and {len(names) - _MOST_FUSED} more" if len(names) > _MOST_FUSED else ""
        return ", ".join(names[:_MOST_FUSED]) + more

    lines, modules = some(one.source for one in fused), some(one.module for one in fused)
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
        parts.append(f"{row.python_calls:,} Python calls")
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
    places = [one.new.source.rpartition(":")[::2] for one in result.culprits[:3] if one.new]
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
