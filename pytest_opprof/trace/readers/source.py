"""A file's content as UTF-8 chunks, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import itertools
import json
import zlib
from collections.abc import Generator, Iterator
from io import BufferedReader
from pathlib import Path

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
