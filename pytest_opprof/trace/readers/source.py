"""A file's content as UTF-8 chunks, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import zlib
from collections.abc import Generator, Iterator
from io import BufferedReader
from pathlib import Path

CHUNK_BYTES = 1 << 19
MAX_UNPACKED_BYTES = 16 << 30
_SAMPLE_BYTES = 64 << 20  # after this much, a gzip file's ratio predicts its size
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
        if (encoding := _wide_encoding(first)) is None:
            yield first.removeprefix(codecs.BOM_UTF8)
            yield from chunks
            return
        decode = codecs.getincrementaldecoder(encoding)(errors="replace").decode
        yield decode(first).encode()
        yield from (decode(chunk).encode() for chunk in chunks)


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


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, the zero bytes of the first ASCII character give it away.
    zeros = tuple(byte == 0 for byte in start[:2])
    return {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(zeros)  # type: ignore[arg-type]
