"""Keeps traces on disk until the report is written, so that memory does not grow with them."""

from __future__ import annotations

import errno
import os
import tempfile
from typing import IO

from pytest_opprof.judge.result import Result
from pytest_opprof.trace.model import Trace
from pytest_opprof.trace.packing import unpack


class Spool:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[tuple[str, str | None], list[tuple[str, int, int]]] = {}

    def put(self, result: Result, traces: list[tuple[str, bytes]]) -> None:
        if self._file is None:
            # Unbuffered, so that a full disk shows here and not when the report is written.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - until close()
        places = self._places[result.test, result.name] = []
        for label, data in traces:
            offset = self._file.seek(0, os.SEEK_END)
            if self._file.write(data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            places.append((label, offset, len(data)))

    def traces(self, result: Result) -> list[tuple[str, Trace]]:
        traces = []
        for label, offset, size in self._places.get((result.test, result.name), ()):
            assert self._file is not None
            self._file.seek(offset)
            traces.append((label, unpack(self._file.read(size))))
        return traces

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
