"""Results for a pull request's comment or a job's summary."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from pytest_opprof.judge.result import Result
from pytest_opprof.judge.work_gate import show_count
from pytest_opprof.model.metrics import COUNTS, METRICS, is_part
from pytest_opprof.model.units import format_change, format_rate, format_us, printable
from pytest_opprof.report import terminal
from pytest_opprof.report.message import explanation
from pytest_opprof.report.privacy import HomeHider
from pytest_opprof.report.wrapping import fit_to_width

_MOST_CHARS = 60_000  # GitHub refuses a comment of more than 65,536
_HEADER = "| Verdict | Test | Metric | Now | Baseline | Change |\n|---|---|---|--:|--:|--:|\n"


def to_markdown_file(
    results: Sequence[Result], incomplete: str | None, origin: Mapping[str, str]
) -> bytes:
    return to_markdown(results, incomplete).encode()


def to_markdown(results: Sequence[Result], incomplete: str | None = None) -> str:
    ordered = [result for result in terminal.worst_first(results) if not result.folded]
    title = terminal.counts(ordered) or "nothing was measured"
    text = f"### opprof: {'incomplete; ' * bool(incomplete)}{title}\n\n"
    if incomplete:
        text += f"**This run is incomplete:** {incomplete}. These are the results so far.\n\n"
    if ordered and terminal.nothing_compared(ordered):
        text += "**Nothing was compared.**\n\n"
    if compared := terminal.comparisons(ordered):
        text += f"{compared[0].upper()}{compared[1:]}.\n\n"
    failing = [result for result in ordered if result.fails]
    text += _table(failing, _MOST_CHARS // 4)
    text += _within([_details(result) for result in failing], _MOST_CHARS // 3, "explanations")
    warnings = [f"**Warning:** {code_span(line)}\n\n" for line in terminal.warnings(ordered)]
    text += _within(warnings, _MOST_CHARS // 40, "warnings")

    if inherited := [result for result in ordered if result.base_commit]:
        text += "**These had regressed on the base branch already, and do not fail:**\n\n"
        text += _within(list(map(_details, inherited)), _MOST_CHARS // 10, "explanations")
    accepted = [
        result for result in ordered if result.stored and result.baseline_work and not result.fails
    ]
    if accepted:
        text += f"**This update accepts:**\n\n{_table(accepted, _MOST_CHARS // 20)}"
        text += _within(
            [_details(result) for result in accepted], _MOST_CHARS // 10, "explanations"
        )
    rest = [
        result
        for result in ordered
        if not (result.fails or (result.stored and result.baseline_work))
    ]
    if rest:
        remarks = [
            f"- {code_span(result.label)}: {code_span(line)}\n"
            for result in rest
            for line in _remarks(result)
        ]
        body = _table(rest, _MOST_CHARS // 8) + _within(remarks, _MOST_CHARS // 20, "notes")
        text += f"<details><summary>{terminal.counts(rest)}</summary>\n\n{body}\n</details>\n"
    return HomeHider().text(text)


def _remarks(result: Result) -> list[str]:
    says_more = result.verdict != "unchanged" and not result.stored
    return [result.reason] * says_more + result.all_notes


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
        code_span(result.label).replace("|", "\\|"),
        *_deciding_figures(result),
    )
    return f"| {' | '.join(cells)} |\n"


def _deciding_figures(result: Result) -> list[str]:
    """The metric's name, its value, the baseline's, and the change."""
    name = result.metric or "time_us"
    if part := result.part(name):
        times = ("" if us is None else format_us(us) for us in (part.time_us, part.baseline_us))
        change = "" if part.change is None else format_change(part.change)
        return [code_span(METRICS[name].words).replace("|", "\\|"), *times, change]
    if name == "growth" or is_part(name):
        return ["growth" if name == "growth" else "time", "", "", ""]
    if name == "first_call_us":
        return [
            METRICS[name].words,
            format_us(result.first_call_us or 0) * bool(result.first_call_us),
            "",
            "",
        ]
    if name == "compile_us" and (work := result.work):
        compiles = (
            work.typical_compile,
            result.baseline_work and result.baseline_work.compile_like(work),
        )
        return [METRICS[name].words, *(format_us(t.total_us) if t else "" for t in compiles), ""]
    if name == "speedup":
        return [name, f"{result.speedup:.2f}x", "", ""]
    if METRICS[name].is_time and result.time_us is not None:
        now_text, was_text = ("" if us is None else format_us(us) for us in result.compared_us)
        if rate := result.items_per_s:
            now_text += f", {format_rate(rate)} items/s"
        word = f"{result.compared_time} time".strip()
        return [word, now_text, was_text, terminal.describe_change(result) or ""]
    name = name if name in COUNTS else "flops"
    now, was = (
        work.counts.get(name) if work else None for work in (result.work, result.baseline_work)
    )
    exact = now and was and now.low == now.high and was.low == was.high > 0
    change = format_change(now.median / was.median - 1) if now and was and exact else ""
    return [
        METRICS[name].words,
        *(show_count(name, count) if count else "" for count in (now, was)),
        change,
    ]


def _details(result: Result) -> str:
    first, *rest = explanation(result)
    lines = [
        *fit_to_width(first),
        *(fitting for line in rest for fitting in fit_to_width(line, "  ")),
    ]
    text = code_span(result.label) + code_block("text", "\n".join(lines))
    for edit in result.edits[:1]:
        place = code_span(f"{edit.function} at {edit.source}")
        text += f"Edited: {place}{code_block('diff', edit.diff)}"
    return text


def code_block(language: str, body: str) -> str:
    fence = _backticks(body, least=3)
    return f"\n{fence}{language}\n{body.rstrip()}\n{fence}\n\n"


def code_span(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    mark = _backticks(text, least=1)
    return f"{mark} {printable(text)} {mark}" if "`" in text else f"`{printable(text)}`"


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
