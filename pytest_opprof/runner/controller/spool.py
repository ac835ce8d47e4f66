"""Keeps traces on disk until the report is written, so that memory does not grow with them."""

from __future__ import annotations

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
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - until close()
        self._places[result.test, result.name] = [
            (label, self._file.seek(0, os.SEEK_END), self._file.write(data))
            for label, data in traces
        ]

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
