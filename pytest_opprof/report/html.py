"""The HTML report: one file that needs no network."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path

from pytest_opprof.judge.result import Result
from pytest_opprof.report.anchor import anchor
from pytest_opprof.trace.model import Trace


def write_report(
    path: Path,
    results: Sequence[Result],
    traces: Callable[[Result], list[tuple[str, Trace]]],
    facts: Mapping[str, str],
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        f'<p id="{anchor(r.test, r.name)}">{escape(f"{r.label} {r.verdict}: {r.reason}")}</p>'
        for r in results
    ]
    path.write_text("\n".join(lines), encoding="utf-8", errors="replace")
