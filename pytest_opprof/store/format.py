"""The baseline file: JSON with a line for each list and each table row, so that diffs read well."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from msgspec import Struct

from pytest_opprof.model.record import Record

FORMAT = 1


class Baseline(Struct):
    format: int
    test: str
    measurements: list[Record]


class _Header(Struct):
    format: int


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
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if any(line.startswith(b"<<<<<<<") for line in data.splitlines()):
            raise CorruptBaseline("holds an unresolved merge conflict") from error
        raise CorruptBaseline(f"is damaged ({error})") from error
    for record in baseline.measurements:
        timed = record.samples and all(sample.wall_us for sample in record.samples)
        if not timed and not record.conditions.work_only:
            raise CorruptBaseline("is damaged (a timed measurement lacks its samples)")
    return baseline


def encode(test: str, records: list[Record]) -> bytes:
    return (_layout(msgspec.to_builtins(Baseline(FORMAT, test, records)), "") + "\n").encode()


def _layout(value: Any, indent: str) -> str:
    inner = indent + " "
    if isinstance(value, dict) and any(isinstance(v, dict | list | tuple) for v in value.values()):
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
