"""The table at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.model.units import (
    format_bytes,
    format_change,
    format_flops,
    format_rate,
    format_us,
    natural_order,
    plural,
    printable,
)
from pytest_opprof.report.wrapping import fit_to_width

_MOST_QUIET_ROWS = 20
_MOST_REFERENCES = 4
_COMMIT_DIGITS = 10
_REFERENCES = {
    "source": "the code at the last update",
    "samples": "stored samples",
    "ref": "the old code",
}
_Columns = dict[str, Callable[[Result], str]]
_WORK_COLUMNS: _Columns = {
    "FLOPs": lambda result: _count(result, "flops"),
    "allocated": lambda result: _count(result, "allocated_bytes"),
    "peak": lambda result: _count(result, "peak_bytes"),
}
_TIME_COLUMNS: _Columns = {
    "FLOP/s": lambda result: _flop_rate(result.flops_per_s),
    "peak": _WORK_COLUMNS["peak"],
}


class Line(NamedTuple):
    text: str
    colour: str | None = None


def worst_first(results: Sequence[Result]) -> list[Result]:
    def rank(result: Result) -> tuple[object, ...]:
        slowdown = (result.change or 0) if result.verdict == "regressed" else 0  # others' are noise
        names = natural_order(result.test), natural_order(result.name or "")
        return (
            WORST_FIRST.index(result.verdict),
            bool(result.base_commit),
            result.folded,
            -slowdown,
            *names,
        )

    return sorted(results, key=rank)


def nothing_compared(results: Sequence[Result]) -> bool:
    return all(result.baseline_work is None and not result.stored for result in results)


def table(results: Sequence[Result], *, verbose: bool) -> Iterator[Line]:
    """Unless `verbose`, rows that need no attention are cut short."""
    ordered = [result for result in worst_first(results) if verbose or not result.folded]
    quiet = [r for r in ordered if not r.fails and (r.stored or r.verdict in ("unchanged", "new"))]
    # Of results with the same notes, the first is shown however many there are.
    noted = {
        id(result) for result in {tuple(r.notes): r for r in reversed(quiet) if r.notes}.values()
    }
    quiet = [result for result in quiet if id(result) not in noted or result.stored]
    hidden = set() if verbose else {id(result) for result in quiet[_MOST_QUIET_ROWS:]}
    shown = [result for result in ordered if id(result) not in hidden]
    timed = any(result.time_us is not None for result in results)
    columns = _TIME_COLUMNS if timed else _WORK_COLUMNS
    if any(result.items_per_s for result in shown):
        columns = {
            "items/s": lambda r: format_rate(r.items_per_s) if r.items_per_s else "-"
        } | columns
    if any(result.work and result.time_us is None for result in shown):
        columns = columns | {"total": lambda result: _count(result, "total_bytes")}
    header = ("verdict", *(("time", "baseline", "change") if timed else ()), *columns, "test")
    rows = [
        (
            r.verdict,
            *(_time_cells(r) if timed else ()),
            *(cell(r) for cell in columns.values()),
            _label(r),
        )
        for r in shown
    ]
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
                yield from map(Line, fit_to_width(printable(remark), "    "))
    if hidden:
        yield Line(f"... and {len(hidden)} more (-v lists them)")


def counts(results: Sequence[Result]) -> str:
    results = [result for result in results if not result.folded]
    tally = Counter(result.verdict for result in results)
    text = ", ".join(f"{tally[verdict]} {verdict}" for verdict in WORST_FIRST if tally[verdict])
    stored = sum(result.stored for result in results)
    return f"{text}; {stored} stored" if stored else text


def comparisons(results: Sequence[Result]) -> str | None:
    """What time was compared with, for the whole run."""
    tally = Counter(filter(None, (describe_reference(r) for r in results if not r.folded)))
    listed = ", ".join(
        f"{text} ({plural(count, 'measurement')})"
        for text, count in tally.most_common(_MOST_REFERENCES)
    )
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
    reasons = Counter(
        result.no_source for result in results if result.no_source and not result.stored
    )
    return [
        f"the old code did not run for {plural(count, 'measurement')}: {printable(reason)}"
        for reason, count in reasons.most_common()
    ] + [printable(f"{result.test} {result.renamed}") for result in results if result.renamed]


def _remarks(result: Result) -> list[str]:
    if result.fails:  # its failure message has said it all
        return []
    if result.base_commit:
        return [result.reason, *result.causes, *result.all_notes]
    if result.verdict == "unchanged" or result.stored:
        accepted = [result.reason] if result.verdict == "regressed" else []
        return [*accepted, *result.all_notes]
    # The time is in the table already, and without it one line serves every new test.
    time = f"{format_us(result.time_us)}; " if result.time_us else ""
    return [result.reason.removeprefix(time), *result.all_notes]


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


def _time_cells(result: Result) -> list[str]:
    return [cell or "-" for cell in (*describe_times(result), describe_change(result))]


def _flop_rate(rate: float | None) -> str:
    return "-" if rate is None else format_flops(rate).removesuffix("FLOP").strip()


def _label(result: Result) -> str:
    return printable(result.label)


def _count(result: Result, name: str) -> str:
    value = result.work.median(name) if result.work else None
    if value is None:
        return "-"
    return format_flops(value) if name == "flops" else format_bytes(value)
