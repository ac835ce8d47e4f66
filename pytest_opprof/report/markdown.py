"""Results for a pull request's comment or a job's summary."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_opprof.judge.result import Result
from pytest_opprof.model.units import printable
from pytest_opprof.report import terminal
from pytest_opprof.report.message import explanation
from pytest_opprof.report.privacy import HomeHider

_MOST_CHARS = 60_000  # GitHub refuses a comment of more than 65,536
_HEADER = "| Verdict | Test | Time | Baseline | Change |\n|---|---|--:|--:|--:|\n"


def to_markdown(results: Sequence[Result], incomplete: str | None = None) -> str:
    ordered = terminal.worst_first(results)
    title = terminal.counts(ordered) or "nothing was measured"
    text = f"### opprof: {'incomplete; ' * bool(incomplete)}{title}\n\n"
    if incomplete:
        text += f"**This run is incomplete:** {incomplete}. These are the results so far.\n\n"
    if ordered and terminal.nothing_compared(ordered):
        text += "**Nothing was compared.**\n\n"
    if compared := terminal.comparisons(ordered):
        text += f"{compared[0].upper()}{compared[1:]}.\n\n"
    warnings = [f"**Warning:** {_code(line)}\n\n" for line in terminal.warnings(ordered)]
    text += _within(warnings, _MOST_CHARS // 20, "warnings")
    notable = [one for one in ordered if one.fails or one.verdict != "unchanged"]
    rest = [one for one in ordered if not one.fails and one.verdict == "unchanged"]
    explained = [one for one in notable if one.fails or not (one.stored or one.verdict == "new")]
    text += _table(notable, _MOST_CHARS // 3)
    text += _within([_details(one) for one in explained], _MOST_CHARS // 3, "explanations")
    remarks = [f"- {_code(one.label)}: {_code(note)}\n" for one in rest for note in one.notes]
    text += _within(remarks, _MOST_CHARS // 40, "notes") + "\n" * bool(remarks)
    if rest:
        table = _table(rest, _MOST_CHARS // 4)
        text += f"<details><summary>{len(rest)} unchanged</summary>\n\n{table}</details>\n"
    return HomeHider().text(text)


def _table(results: Sequence[Result], room: int) -> str:
    if not results:
        return ""
    return f"{_HEADER}{_within(list(map(_row, results)), room, 'rows')}\n"


def _within(parts: list[str], room: int, noun: str) -> str:
    kept: list[str] = []
    for part in parts:
        if (room := room - len(part)) < 0:
            return "".join(kept) + f"\n{len(parts) - len(kept)} more {noun} are in the report.\n\n"
        kept.append(part)
    return "".join(kept)


def _row(result: Result) -> str:
    cells = (
        f"**{result.verdict}**" if result.fails else result.verdict,
        # A table takes a pipe for its own even inside a code span.
        _code(result.label).replace("|", "\\|"),
        *terminal.describe_times(result),
        terminal.describe_change(result) or "",
    )
    return f"| {' | '.join(cells)} |\n"


def _details(result: Result) -> str:
    body = "\n  ".join(explanation(result))
    fence = _backticks(body, least=3)
    return f"{_code(result.label)}\n{fence}text\n{body}\n{fence}\n\n"


def _code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    mark = _backticks(text, least=1)
    return f"{mark} {printable(text)} {mark}" if "`" in text else f"`{printable(text)}`"


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
