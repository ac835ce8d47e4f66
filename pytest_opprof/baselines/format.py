"""The baseline file: JSON that is laid out for the person who reviews its diff.

It puts a summary first, and gives each operator a line that changes only when its work
does. What changes with every recording or edit, a row's time and its line number, is kept apart
in one list for each table. Format 1 had both in the rows, and reads as it is. Format 2 had one
digest of the code for the whole file, and format 3 has one for each measurement.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from statistics import median, quantiles
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.model.metrics import COUNTS
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import Timing, median_us, steps_us
from pytest_opprof.model.work import TABLES, Frame, Row, Work, file_of

FORMAT = 3


class Baseline(Struct):
    format: int
    test: str
    measurements: list[Record]
    code: str | None = None  # of format 2; `decode` hands it to each record


class _Header(Struct):
    format: int


class _Columns(Struct):
    row_lines: dict[str, list[int]] = {}
    row_times_us: dict[str, list[float]] = {}
    row_noise_us: dict[str, list[float]] = {}
    other_ranks: list[_Columns] = []


class _AllColumns(Struct):
    measurements: list[_Columns]


class CorruptBaseline(Exception):
    """The file is damaged, and an update may replace it."""


class NewerBaseline(Exception):
    """A later version wrote the file, and this one must leave it alone."""


def decode(data: bytes) -> Baseline:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(data, type=_Header).format
        if version > FORMAT:
            raise NewerBaseline(f"has format {version}, and this version reads up to {FORMAT}")
        if version < 1:
            raise CorruptBaseline(f"has the unknown format {version}")
        baseline = msgspec.json.decode(data, type=Baseline)
        apart = msgspec.json.decode(data, type=_AllColumns).measurements
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if any(line.startswith(b"<<<<<<<") for line in data.splitlines()):
            raise CorruptBaseline("holds an unresolved merge conflict") from error
        raise CorruptBaseline(f"is damaged ({error})") from error
    for record, columns in zip(baseline.measurements, apart, strict=True):
        if not all(sample.wall_us for sample in record.samples):
            raise CorruptBaseline("is damaged (a sample is empty)")
        record.code = record.code or baseline.code
        _put_back(record.work, columns)
        for other, its_columns in zip(record.other_ranks, columns.other_ranks, strict=True):
            _put_back(other.work, its_columns)
    return baseline


def encode(test: str, records: list[Record]) -> bytes:
    document = {"format": FORMAT, "test": test, "measurements": list(map(_take_apart, records))}
    return (_layout(document, "") + "\n").encode()


def _work_apart(work: Work) -> dict[str, Any]:
    plain = {key: value for key, value in msgspec.to_builtins(work).items() if value != 0}
    columns = _Columns()
    for table in TABLES:
        if rows := sorted(getattr(work, table), key=_reading_order):
            plain[table] = [_lasting_fields(row) for row in rows]
            if any(lines := [_place(row)[1] for row in rows]):
                columns.row_lines[table] = lines
            if any(times_us := [row.time_us for row in rows]):
                columns.row_times_us[table] = times_us
            if any(noise_us := [row.noise_us for row in rows]):
                columns.row_noise_us[table] = noise_us
    apart = {key: value for key, value in msgspec.to_builtins(columns).items() if value}
    return {"work": plain} | apart


def _take_apart(record: Record) -> dict[str, Any]:
    conditions = msgspec.to_builtins(record.conditions)
    if record.conditions.ranks == 1:
        del conditions["ranks"]
    if not record.conditions.no_data:
        del conditions["no_data"]
    accepted = record.accepted_change
    others = [
        {"ranks": rank_work.ranks} | _work_apart(rank_work.work) for rank_work in record.other_ranks
    ]
    summary = (
        {"median_us": round(median_us(record.samples, "time_us"), 3)} if record.samples else {}
    )
    summary |= {
        name: record.work.counts[name].median for name in COUNTS if name in record.work.counts
    }
    return {
        "name": record.name,
        "summary": summary,
        "conditions": conditions,
        "environment": msgspec.to_builtins(record.environment),
        **_work_apart(record.work),
        **({"other_ranks": others} if others else {}),
        "samples": msgspec.to_builtins(record.samples),
        "code": record.code,
        "sources": record.sources,
        **({} if accepted is None else {"accepted_change": round(accepted, 3)}),
    }


def _put_back(work: Work, columns: _Columns) -> None:
    for table in TABLES:
        rows: list[Row] = getattr(work, table)
        lines = columns.row_lines.get(table, [0] * len(rows))
        times_us = columns.row_times_us.get(table, [row.time_us for row in rows])
        noise_us = columns.row_noise_us.get(table, [0.0] * len(rows))
        if not len(rows) == len(lines) == len(times_us) == len(noise_us):
            raise CorruptBaseline(f"is damaged (the lines or times do not fit the rows of {table})")
        for row, line, time_us, noise in zip(rows, lines, times_us, noise_us, strict=True):
            row.noise_us = noise or row.noise_us
            row.source, row.time_us = f"{row.source}:{line}" if line else row.source, time_us


def _place(row: Row) -> tuple[str, int]:
    file, _, line = row.source.rpartition(":")
    return (file, int(line)) if line.isdecimal() and int(line) else (row.source, 0)


def _reading_order(row: Row) -> tuple[object, ...]:
    return *_place(row), row.module, row.name, row.dtype, row.library or ()


def _lasting_fields(row: Row) -> dict[str, Any]:
    fields = msgspec.to_builtins(row) | {"time_us": 0, "noise_us": 0, "source": _place(row)[0]}
    return {key: value for key, value in fields.items() if value or key in ("name", "calls")}


def _layout(value: Any, indent: str) -> str:
    inner = indent + " "
    if (
        isinstance(value, dict)
        and "calls" not in value
        and any(isinstance(v, dict | list | tuple) for v in value.values())
    ):
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


# The deciles, with both ends. The stored rule reads only the first decile and the median.
_STORED_ROUNDS = 11


def for_baseline(record: Record) -> Record:
    if record.conditions.work_only:
        return as_work_only(record)
    samples = [_deciles(sample) for sample in record.samples]
    return replace(record.with_each_work(_without_line_numbers), samples=samples)


def as_work_only(record: Record) -> Record:
    conditions = replace(record.conditions, work_only=True)
    record = record.with_each_work(lambda work: _without_line_numbers(work.without_times()))
    return replace(record, conditions=conditions, samples=[])


def _without_line_numbers(work: Work) -> Work:
    """In call paths, where any edit above would change them."""

    def lasting(row: Row) -> Row:
        library = row.library and row.library._replace(source=file_of(row.library.source))
        return replace(
            row,
            fused=(),
            library=library,
            path=tuple(Frame(frame.function, "") for frame in row.path),
        )

    tables = ("ops", "collectives", "functions")
    return replace(work, **{table: list(map(lasting, getattr(work, table))) for table in tables})


def _deciles(sample: Timing) -> Timing:
    """Rounds from the fastest to the slowest. One that falls between two is their weighted mean."""
    if sample.means_us:
        sample = replace(sample, means_us=[round(median(sample.means_us), 3)])
    sample = replace(sample, parts_us={m: _deciles_of(us) for m, us in sample.parts_us.items()})
    if len(sample.wall_us) <= _STORED_ROUNDS:
        return sample
    times_us = steps_us(sample, "wall_us")
    order = sorted(range(len(times_us)), key=times_us.__getitem__)

    def pick(column: Sequence[float]) -> list[float]:
        picked = []
        for decile in range(_STORED_ROUNDS):
            rank, part = divmod(decile * (len(order) - 1) / (_STORED_ROUNDS - 1), 1)
            low, high = (column[order[int(rank) + step]] for step in (0, part > 0))
            picked.append(float(f"{low + part * (high - low):.5g}"))
        return picked

    return replace(
        sample,
        wall_us=pick(sample.wall_us),
        cpu_us=pick(sample.cpu_us),
        delay_us=pick(sample.delay_us),
        probes_us={name: pick(column) for name, column in sample.probes_us.items()},
    )


def _deciles_of(times_us: list[float]) -> list[float]:
    if len(times_us) <= _STORED_ROUNDS:
        return times_us
    deciles = min(times_us), *quantiles(times_us, n=10, method="inclusive"), max(times_us)
    return [float(f"{time_us:.5g}") for time_us in deciles]
