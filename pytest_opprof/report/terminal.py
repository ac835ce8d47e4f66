"""The table at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.model.units import (
    format_bytes,
    format_change,
    format_flops,
    format_us,
    plural,
    printable,
)

_MOST_QUIET_ROWS = 20
_MOST_REFERENCES = 4
_COMMIT_DIGITS = 10
_REFERENCES = {
    "source": "the code at the last update",
    "samples": "stored samples",
    "ref": "the other side",
}
_HEADER = ("verdict", "time", "baseline", "change", "FLOP/s", "peak", "test")
_WORK_HEADER = ("verdict", "FLOPs", "allocated", "peak", "test")


class Line(NamedTuple):
    text: str
    colour: str | None = None


def worst_first(results: Sequence[Result]) -> list[Result]:
    def rank(one: Result) -> tuple[object, ...]:
        slowdown = (one.change or 0) if one.verdict == "regressed" else 0  # others' are noise
        return WORST_FIRST.index(one.verdict), -slowdown, one.test, one.name or ""

    return sorted(results, key=rank)


def nothing_compared(results: Sequence[Result]) -> bool:
    return all(result.baseline_work is None and not result.stored for result in results)


def table(results: Sequence[Result], *, verbose: bool) -> Iterator[Line]:
    """Unless `verbose`, rows that need no attention are cut short."""
    ordered = worst_first(results)
    quiet = [r for r in ordered if not r.fails and (r.stored or r.verdict in ("unchanged", "new"))]
    # Of results with the same notes, the first is shown however many there are.
    noted = {id(one) for one in {tuple(r.notes): r for r in reversed(quiet) if r.notes}.values()}
    quiet = [result for result in quiet if id(result) not in noted or result.stored]
    hidden = set() if verbose else {id(result) for result in quiet[_MOST_QUIET_ROWS:]}
    shown = [result for result in ordered if id(result) not in hidden]
    timed = any(result.time_us is not None for result in results)
    header = _HEADER if timed else _WORK_HEADER
    rows = [_timed_cells(result) if timed else _work_cells(result) for result in shown]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def layout(cells: Sequence[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:-1], widths[1:], strict=False))
        return "  ".join([cells[0].ljust(widths[0]), *figures, cells[-1]])

    yield Line(layout(header))
    said: set[str] = set()
    for result, cells in zip(shown, rows, strict=True):
        yield Line(layout(cells), _colour(result))
        for remark in _remarks(result):
            if verbose or remark not in said or result.metric is not None:
                said.add(remark)
                yield Line(f"    {remark}")
    if hidden:
        yield Line(f"... and {len(hidden)} more (-v lists them)")


def counts(results: Sequence[Result]) -> str:
    tally = Counter(result.verdict for result in results)
    text = ", ".join(f"{tally[verdict]} {verdict}" for verdict in WORST_FIRST if tally[verdict])
    stored = sum(result.stored for result in results)
    return f"{text}; {stored} stored" if stored else text


def comparisons(results: Sequence[Result]) -> str | None:
    """What time was compared with, for the whole run."""
    tally = Counter(filter(None, map(describe_reference, results)))
    listed = ", ".join(f"{text} ({count})" for text, count in tally.most_common(_MOST_REFERENCES))
    more = ", and others" * (len(tally) > _MOST_REFERENCES)
    return f"time compared with {listed}{more}" if tally else None


def describe_reference(result: Result) -> str | None:
    if result.change is None:
        timed = result.time_us is not None and result.compared_with == "work"
        return "nothing, since this machine has no stored samples" if timed else None
    if result.baseline_commit:
        return f"commit {result.baseline_commit[:_COMMIT_DIGITS]}"
    return _REFERENCES.get(result.compared_with or "")


def warnings(results: Sequence[Result]) -> list[str]:
    """Each reason for which a baseline's code did not run, once, and each renamed test."""
    reasons = Counter(one.no_source for one in results if one.no_source and not one.stored)
    return [
        f"the baseline's code did not run for {plural(count, 'measurement')}: {printable(reason)}"
        for reason, count in reasons.most_common()
    ] + [printable(f"{one.test} {one.renamed}") for one in results if one.renamed]


def _remarks(result: Result) -> list[str]:
    if result.fails:  # its failure message has said it all
        return []
    if result.base_commit:
        return [result.reason, *result.causes, *result.notes]
    if result.verdict == "unchanged" or result.stored:
        accepted = [result.reason] if result.verdict == "regressed" else []
        return [*accepted, *result.notes]
    # The time is in the table already, and without it one line serves every new test.
    time = f"{format_us(result.time_us)}; " if result.time_us else ""
    return [result.reason.removeprefix(time), *result.notes]


def _colour(result: Result) -> str | None:
    if result.fails:
        return "red"
    if result.stored or result.verdict == "unchanged":
        return None
    return "green" if result.verdict == "improved" else "yellow"


def describe_times(result: Result) -> list[str]:
    """The two times that the change is about."""
    word = result.compared_time
    return ["" if us is None else f"{word} {format_us(us)}".strip() for us in result.compared_us]


def describe_change(result: Result) -> str | None:
    if result.change is None or result.change_interval is None:
        return None
    low, high = map(format_change, result.change_interval)
    return f"{format_change(result.change)} ({low} to {high})"


def _timed_cells(result: Result) -> tuple[str, ...]:
    rate = result.flops_per_s
    return (
        result.verdict,
        *(cell or "-" for cell in describe_times(result)),
        describe_change(result) or "-",
        "-" if rate is None else format_flops(rate).removesuffix("FLOP").strip(),
        _count(result, "peak_bytes"),
        result.label,
    )


def _work_cells(result: Result) -> tuple[str, ...]:
    figures = (_count(result, name) for name in ("flops", "allocated_bytes", "peak_bytes"))
    return (result.verdict, *figures, result.label)


def _count(result: Result, name: str) -> str:
    value = result.work.median(name) if result.work else None
    if value is None:
        return "-"
    return format_flops(value) if name == "flops" else format_bytes(value)
