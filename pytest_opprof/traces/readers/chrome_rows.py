"""Streams the rows of a Chrome trace, whatever its compression, so that memory stays small.

Most chunks are cut after a row and decoded whole. One that fails, be it the last, a badly cut one
or one with a row that is not JSON, is taken row by row and repaired where the meaning is certain.
"""

from __future__ import annotations

import codecs
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Generator, Iterator
from decimal import Decimal
from io import BufferedReader
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

CHUNK_BYTES = 1 << 19
MAX_UNPACKED_BYTES = 16 << 30
_SAMPLE_BYTES = 64 << 20  # after this much, a gzip file's ratio predicts its size
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "zstd-compressed; unpack it first",
    b"BZh": "bzip2-compressed; unpack it first",
    b"\xfd7zXZ": "xz-compressed; unpack it first",
    b"SQLite format": "a database; export the profile as a Chrome trace",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}


class BadTrace(Exception):
    """The file cannot be read honestly. The message says why."""


def read_chunks(path: Path) -> Generator[bytes]:
    with path.open("rb") as file:
        chunks = _unpacked(file, path.stat().st_size)
        first = next(chunks, b"")
        for magic, what in _ARCHIVES.items():
            if first.startswith(magic):
                raise BadTrace(f"the file is {what}")
        whole = itertools.chain([first], chunks)
        for text in codecs.iterdecode(whole, json.detect_encoding(first), errors="replace"):
            yield text.encode()


def _unpacked(file: BufferedReader, size_bytes: int) -> Iterator[bytes]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    read_bytes = 0
    try:
        while chunk := stream.read(CHUNK_BYTES):
            read_bytes += len(chunk)
            expected_bytes = size_bytes
            if size_bytes and read_bytes > _SAMPLE_BYTES:
                expected_bytes = read_bytes * size_bytes // file.tell()
            if max(read_bytes, expected_bytes) > MAX_UNPACKED_BYTES:
                raise BadTrace(
                    f"unpacked, it is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB; "
                    "record fewer steps"
                )
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        what = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
        raise BadTrace(f"the gzip data is {what}; copy or record it again") from None


MAX_ROW_BYTES = 32 << 20
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_ROWS = re.compile(rb"\}\s*,\s*(?=\{)")
_SEPARATOR = re.compile(r"[\s,]*")
# torch pastes a label in as it is, between these fixed neighbours.
_PASTED_NAME = re.compile(r'("name": ")(.*)(", "pid": )', re.DOTALL)
_PASTED_INFINITY = re.compile(r"(?<=[:,\[] )(-?inf|-?nan)(?=\s*[,\]}])")
_TORCH_ROW_END = re.compile(r"\n  \}")
_LENIENT = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=str)


class Args(Struct, frozen=True, gc=False):
    """The arguments that some reader needs. All others are skipped undecoded."""

    correlation: Any = 0
    name: Any = None
    sequence: Any = field(default=-1, name="Sequence number")
    dims: Raw = field(default=Raw(), name="Input Dims")
    old_dims: Raw = field(default=Raw(), name="Input dims")
    types: Raw = field(default=Raw(), name="Input type")
    scalars: Raw = field(default=Raw(), name="Concrete Inputs")
    size_bytes: Any = field(default=0, name="Bytes")
    device_type: Any = field(default=0, name="Device Type")
    address: Any = field(default=0, name="Addr")
    task_type: Any = field(default=None, name="Task Type")
    collective: Any = field(default=None, name="Collective name")
    group: Any = field(default=None, name="Process Group Name")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    elements: Any = field(default=None, name="In msg nelems")
    count: Any = None  # of an Ascend collective's elements
    color: Any = None
    hint: Any = field(default=None, name="event-hint")
    batch: Any = field(default=None, name="seqNo")
    kernel_us: Any = field(default=None, name="kernel-duration-us")


class Row(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | int | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    # A float cannot hold the nanoseconds of an epoch stamp.
    ts: Decimal | None = None
    dur: float | None = None
    id: Any = None
    args: Args = Args()


def parse_number(text: str) -> int | float:
    """A data frame writes 12 as 12.0. An id may have more digits than a float holds."""
    value = float(text)
    if value.is_integer() and 0 < abs(value) < 2**64:
        exact = Decimal(text)
        return int(exact) if exact == int(exact) else value
    return value or 0


_ROW = msgspec.json.Decoder(Row, strict=False, float_hook=parse_number)
_ROWS = msgspec.json.Decoder(list[Row], strict=False, float_hook=parse_number)
_REENCODE = msgspec.json.Encoder(decimal_format="number").encode


class RowStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.outside = b""  # the text before and after the list of rows
        self.closed = False  # the list has its closing bracket
        self.in_object = False
        self._chunks = chunks
        self._count = 0

    def __iter__(self) -> Iterator[list[Row]]:
        pending = self._skip_header()
        for chunk in self._chunks:
            rows, pending = self._take(pending + chunk, last=False)
            yield rows
            if self.closed:
                pending += next(self._chunks, b"")
                break
            if len(pending) > MAX_ROW_BYTES:
                raise BadTrace(self._damage(pending[:200].decode(errors="replace")))
        if not self.closed:
            rows, pending = self._take(pending, last=True)
            yield rows
        self._finish(pending)

    def _skip_header(self) -> bytes:
        text = next(self._chunks)
        if text.startswith(b"["):
            return text[1:]
        self.in_object = True
        while (found := _EVENTS_KEY.search(text)) is None:
            if len(text) > MAX_ROW_BYTES or not (chunk := next(self._chunks, b"")):
                raise BadTrace('it has no "traceEvents" list, so it is not a Chrome trace')
            text += chunk
        self.outside = text[: found.start()]
        return text[found.end() :]

    def _finish(self, rest: bytes) -> None:
        rest = rest.strip()
        if self.closed and rest and not (self.in_object and rest.startswith((b",", b"}"))):
            raise BadTrace(f"more text follows the list of events: {rest[:60]!r}")
        if self.closed and _EVENTS_KEY.search(rest):
            raise BadTrace("it holds several traces, one after another; split it")
        if not self.closed and (rest or self.in_object):
            raise BadTrace(
                f"the file is truncated after {self._count} events, so its figures would be too "
                "low; copy or record it again"
            )
        self.outside += rest

    def _take(self, data: bytes, *, last: bool) -> tuple[list[Row], bytes]:
        """The whole rows at the start of `data`, and the rest."""
        cuts = list(_BETWEEN_ROWS.finditer(data, max(0, len(data) - 20_000)))
        rows: list[Row] = []
        if cuts:
            try:
                rows = _ROWS.decode(b"[%b]" % data[: cuts[-1].start() + 1].lstrip(b", \t\r\n"))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                pass
            else:
                self._count += len(rows)
                data = data[cuts[-1].end() :]
                if not last:
                    return rows, data
        slow, rest = self._one_by_one(data.decode(errors="surrogateescape"), last=last)
        return rows + slow, rest.encode(errors="surrogateescape")

    def _one_by_one(self, text: str, *, last: bool) -> tuple[list[Row], str]:
        rows: list[Row] = []
        at = 0
        while (at := _SEPARATOR.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self.closed = True
                return rows, text[at + 1 :]
            if text[at] != "{":
                raise BadTrace(self._damage(text[at : at + 200]))
            try:
                found = _parse(text, at)
                if found is None:
                    # A row that merely ends with the chunk has no closed list or row after it.
                    if last and re.search(r"\}\s*(,\s*\{|\])", text[at:]):
                        raise BadTrace(self._damage(text[at : at + 200]))
                    break
                value, at = found
                if not isinstance(value.get("args"), dict):
                    value["args"] = {}
                rows.append(_ROW.decode(_REENCODE(_valid_text(value))))
            except RecursionError:
                raise BadTrace(f"event {self._count + 1} is nested too deeply") from None
            except (msgspec.DecodeError, ValueError, ArithmeticError) as error:
                raise BadTrace(f"event {self._count + 1} is invalid: {error}") from None
            self._count += 1
        return rows, text[at:]

    def _damage(self, text: str) -> str:
        return (
            f"event {self._count + 1} is not a valid JSON object of at most "
            f"{MAX_ROW_BYTES >> 20} MiB: {' '.join(text.split())[:120]!a}"
        )


def _parse(text: str, at: int) -> tuple[Any, int] | None:
    """The row at `at` and where it ends, or None if it is unfinished or beyond repair."""
    try:
        return _LENIENT.raw_decode(text, at)
    except json.JSONDecodeError:
        end = _TORCH_ROW_END.search(text, at)
    if end is None:
        return None
    row = _PASTED_NAME.sub(
        lambda found: found[1] + json.dumps(found[2])[1:-1] + found[3], text[at : end.end()], 1
    )
    try:
        return _LENIENT.decode(_PASTED_INFINITY.sub(r'"\1"', row)), end.end()
    except json.JSONDecodeError:
        return None


def _valid_text(value: Any) -> Any:
    """Replaces lone surrogates, which stand for bytes that were not UTF-8."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_valid_text(key): _valid_text(item) for key, item in value.items()}
    return [_valid_text(item) for item in value] if isinstance(value, list) else value
