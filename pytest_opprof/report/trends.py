"""Reads --opprof-json, and turns it into what the tools that keep history read."""

from __future__ import annotations

import hashlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

_MOST_NAME_BYTES = 1024  # Bencher's limit


class BadResults(Exception):
    pass


class Entry(Struct):
    test: str
    verdict: str
    name: str | None = None
    device: str = ""
    machine: str | None = None
    time_us: float | None = None
    metric: str | None = None
    change: float | None = None
    change_interval: tuple[float, float] | None = None
    items_per_s: float | None = None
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


class Results(Struct):
    format: Literal[1]
    results: list[Entry]
    commit: str | None = None
    branch: str | None = None
    commit_date: str | None = None
    date: str | None = None


def _bencher(entries: list[Entry]) -> Any:
    document: dict[str, Any] = {}
    for entry in entries:
        for name, _, value in entry.figures():
            if name == "time":  # Bencher's own measure, which is in nanoseconds
                name, value = "latency", round(value * 1000, 1)
            document.setdefault(entry.label, {})[name] = {"value": value}
        if (
            entry.items_per_s
        ):  # its other own measure; the action takes only figures that should fall
            document[entry.label]["throughput"] = {"value": entry.items_per_s}
    return document


def _bencher_version_1(entries: list[Entry]) -> Any:
    return {label: [{"measures": measures}] for label, measures in _bencher(entries).items()}


def _benchmark_action(entries: list[Entry]) -> Any:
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


def read_results(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(BOM_UTF8), type=Results)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadResults(f"{path} is not a file from --opprof-json ({error})") from None
    except OSError as error:
        raise BadResults(f"{path}: {error.strerror or error}") from None


def convert(path: Path, format: str) -> bytes:
    document = FORMATS[format](read_results(path).results)
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
