"""Ascend's kernel tables: kernel_details.csv and msprof's op_summary. They list no copies."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Lane, Trace
from pytest_opprof.traces.readers.ascend import is_collective, mark_collective
from pytest_opprof.traces.readers.chrome_rows import MAX_ROW_BYTES, BadTrace
from pytest_opprof.traces.readers.collect import MAX_EVENTS, to_ns

_COLUMNS = {
    "name": ("name", "op name"),
    "start": ("start time(us)", "task start time(us)"),
    "duration": ("duration(us)", "task duration(us)"),
    "step": ("step id",),
    "stream": ("stream id",),
    "device": ("device_id",),
}
_NUMBER = re.compile(r"(\d+)(?:[.,](\d*))?([eE][+-]?\d{1,3})?")
_SPREADSHEET_DIGITS = 15
_MOST_LINES_TO_HEADER = 100  # people add a title, notes and empty rows above it
_NO_STEP = ("", "n/a", "nan")


def read(chunks: Iterator[bytes]) -> Trace:
    lines = _lines(chunks)
    above, delimiter, header, columns = _find_header(lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        table = _Table()
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) != len(header):
                raise ValueError(
                    f"{len(cells)} fields under {len(header)} titles; is it truncated?"
                )
            table.add({key: cells[index].strip() for key, index in columns.items()})
    except (csv.Error, ValueError) as error:
        raise BadTrace(f"line {above + reader.line_num} of the table: {error}") from None
    return table.finish()


def _lines(chunks: Iterator[bytes]) -> Iterator[str]:
    pending = ""
    for chunk in chunks:
        *whole, pending = io.StringIO(pending + chunk.decode(), newline="").readlines()
        yield from whole
        if len(pending) > MAX_ROW_BYTES:
            break
    yield pending[:MAX_ROW_BYTES]


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str], dict[str, int]]:
    """Its line number, its separator, its titles, and the columns that matter."""
    for number, line in enumerate(itertools.islice(lines, _MOST_LINES_TO_HEADER), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            header = [_plain(title) for title in cells]
            columns = {
                key: header.index(_plain(title))
                for key, titles in _COLUMNS.items()
                for title in titles
                if _plain(title) in header
            }
            if {"name", "start", "duration"} <= columns.keys():
                return number, delimiter, header, columns
    raise BadTrace(
        "it is neither Chrome trace JSON nor a kernel table with Name, Start Time(us) and "
        f"Duration(us) in its first {_MOST_LINES_TO_HEADER} lines; of Ascend's files, use "
        "trace_view.json or kernel_details.csv"
    )


def _plain(title: str) -> str:
    return re.sub(r"[\s_\"]", "", title).lower()


def _whole_number(text: str) -> str | None:
    """A spreadsheet or a data frame may have made it a float."""
    found = re.fullmatch(r"(\d+)(?:[.,]0*)?", text)
    return found[1] if found else None


def _time_us(text: str, what: str) -> Decimal:
    """Spreadsheets in many languages write a decimal comma."""
    if (found := _NUMBER.fullmatch(text)) is None:
        raise ValueError(f"the {what} {text[:40]!r} is not a number")
    return Decimal(f"{found[1]}.{found[2] or 0}{found[3] or ''}")


class _Table:
    def __init__(self) -> None:
        self._trace = Trace(device="npu", device_model="Ascend")
        self._lanes: dict[Lane, int] = {}
        self._steps: dict[str, list[Event]] = {}
        self._marks: set[str] = set()
        self._rounded = True
        self._bare = False  # some start has no decimals, or has an exponent

    def add(self, row: dict[str, str]) -> None:
        start_us, dur_us = _time_us(row["start"], "start"), _time_us(row["duration"], "duration")
        self._marks |= {mark for mark in ".," if mark in row["start"] + row["duration"]}
        if len(self._marks) > 1:
            raise ValueError('both "." and "," mark numbers; save it without thousands separators')
        digits = "".join(map(str, start_us.as_tuple().digits)).rstrip("0")
        self._rounded &= start_us.adjusted() >= 12 and len(digits) <= _SPREADSHEET_DIGITS
        self._bare |= not re.fullmatch(r"\d+[.,]\d+", row["start"])
        kind = Kind.COLLECTIVE if is_collective(row["name"]) else Kind.KERNEL
        stream, device = (_whole_number(row.get(key, "")) for key in ("stream", "device"))
        name = f"Stream {stream}" if stream else f"{kind.value}s"
        lane = Lane(f"Ascend Hardware {device or ''}".strip(), name, on_device=True)
        index = self._lanes.setdefault(lane, len(self._lanes))
        event = Event(row["name"], kind, index, to_ns(start_us), to_ns(dur_us))
        mark_collective(event)
        self._trace.events.append(event)
        if len(self._trace.events) > MAX_EVENTS:
            raise ValueError(f"over {MAX_EVENTS:,} rows; record fewer steps")
        if step := _whole_number(row.get("step", "")):
            self._steps.setdefault(step, []).append(event)
        elif row.get("step", "").lower() not in _NO_STEP:
            raise ValueError(f"the step {row['step'][:40]!r} is not a whole number")

    def finish(self) -> Trace:
        trace = self._trace
        if not trace.events:
            raise BadTrace("the table has no rows; record it again")
        if self._rounded and len(trace.events) > (1 if self._bare else 30):
            raise BadTrace(
                f"its start times are rounded to {_SPREADSHEET_DIGITS} digits or fewer, as a "
                "spreadsheet saves them, so kernels would seem to overlap; use the original file"
            )
        trace.lanes = [*self._lanes, Lane("host", "steps")]
        for number, (step, events) in enumerate(self._steps.items(), 1):
            start_ns = min(event.start_ns for event in events)
            dur_ns = max(event.end_ns for event in events) - start_ns
            name = f"{labels.PROFILER_STEP}{step}"
            trace.events.append(Event(name, Kind.STEP, len(self._lanes), start_ns, dur_ns, number))
            for event in events:
                event.correlation = number
        trace.notes.append("A kernel table lists no copies, launches or operators.")
        return trace
