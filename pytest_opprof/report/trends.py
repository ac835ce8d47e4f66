"""Turns --opprof-json into what the tools that keep history read."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

_MOST_NAME_BYTES = 1024  # Bencher's limit


class BadResults(Exception):
    pass


class _Entry(Struct):
    test: str
    verdict: str
    name: str | None = None
    time_us: float | None = None
    flops: int | None = None
    peak_bytes: int | None = None
    allocated_bytes: int | None = None

    @property
    def label(self) -> str:
        label = self.test if self.name is None else f"{self.test} ({self.name})"
        if len(data := label.encode()) <= _MOST_NAME_BYTES:
            return label
        return f"{data[:900].decode(errors='ignore')} {hashlib.sha256(data).hexdigest()[:12]}"

    def figures(self) -> Iterator[tuple[str, str, float]]:
        """Name, unit and value. What was not measured is left out, and so is never a zero."""
        figures = (
            ("time", "us", self.time_us),
            ("flops", "FLOP", self.flops),
            ("peak-bytes", "bytes", self.peak_bytes),
            ("allocated-bytes", "bytes", self.allocated_bytes),
        )
        if self.verdict != "unmeasured":
            yield from ((name, unit, value) for name, unit, value in figures if value is not None)


class _Results(Struct):
    format: Literal[1]
    results: list[_Entry]


def _bencher(entries: list[_Entry]) -> Any:
    document: dict[str, Any] = {}
    for entry in entries:
        for name, _, value in entry.figures():
            if name == "time":  # Bencher's own measure, which is in nanoseconds
                name, value = "latency", round(value * 1000, 1)
            document.setdefault(entry.label, {})[name] = {"value": value}
    return document


def _bencher_version_1(entries: list[_Entry]) -> Any:
    return {label: [{"measures": measures}] for label, measures in _bencher(entries).items()}


def _benchmark_action(entries: list[_Entry]) -> Any:
    return [
        {"name": f"{entry.label}: {name}", "unit": unit, "value": value}
        for entry in entries
        for name, unit, value in entry.figures()
    ]


FORMATS = {
    "bencher": _bencher,
    "bencher-v1": _bencher_version_1,
    "github-action-benchmark": _benchmark_action,
}


def convert(path: Path, format: str) -> bytes:
    try:
        entries = msgspec.json.decode(path.read_bytes(), type=_Results).results
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadResults(f"{path} is not a file from --opprof-json ({error})") from None
    return msgspec.json.format(msgspec.json.encode(FORMATS[format](entries)), indent=1) + b"\n"
