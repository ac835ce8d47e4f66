"""Reads a trace that any supported tool wrote. The format is told from the content."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.readers import ascend, ascend_csv, generic, kineto, pypto, xprof
from pytest_opprof.traces.readers.chrome_rows import BadTrace, RowStream, read_chunks
from pytest_opprof.traces.readers.collect import collect_rows
from pytest_opprof.traces.readers.folders import RankFile, find_ranks, find_trace

__all__ = ["BadTrace", "RankFile", "find_ranks", "read_trace"]


def read_trace(path: Path, lanes: Sequence[str] = ()) -> Trace:
    """`lanes` are glob patterns for the lanes that count as the device in a generic trace."""
    try:
        path = find_trace(path) if path.is_dir() else path
        with closing(read_chunks(path)) as chunks, _without_gc():
            return _read(path, chunks, lanes)
    except OSError as error:
        raise BadTrace(f"{path}: {error.strerror or error}") from None
    except BadTrace as error:
        raise BadTrace(f"{path}: {error}") from None


def _read(path: Path, chunks: Iterator[bytes], lanes: Sequence[str]) -> Trace:
    first = next(chunks, b"").lstrip()
    if not first:
        raise BadTrace("the file is empty or blank; record it again")
    chunks = itertools.chain([first], chunks)
    if not first.startswith((b"{", b"[")):
        trace = ascend_csv.read(chunks)
    else:
        found = collect_rows(RowStream(chunks))
        found.path = path
        dialect = next(
            (reader for reader in (ascend, pypto, kineto) if reader.recognises(found)), None
        )
        if dialect is None and not lanes and xprof.recognises(found):
            dialect = xprof
        if dialect is None:
            return generic.finish(found, lanes)
        trace = dialect.finish(found)
    if not trace.events:
        raise BadTrace("the profiler recorded nothing in it; record it again")
    if lanes:
        raise BadTrace("this format marks its own device lanes, so do not choose any")
    return trace


@contextmanager
def _without_gc() -> Iterator[None]:
    """Reading makes no cycles, and collections would take a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
