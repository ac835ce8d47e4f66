"""What a test sends to the controller, on its teardown report."""

from __future__ import annotations

from msgspec import Struct

from pytest_opprof.judge.result import Result
from pytest_opprof.model.record import Record

#: The report's attribute. It holds msgpack bytes, since xdist carries only built-in types.
ATTRIBUTE = "opprof_outcome"


class Entry(Struct):
    result: Result
    machine: str
    record: Record | None = None  # under update, whatever was measured
    store: bool = False
    traces: list[tuple[str, bytes]] = []  # labelled and packed


class Outcome(Struct):
    test: str
    torch: str
    entries: list[Entry]
    store_despite_failure: bool = False  # it failed only because --opprof-strict wants full times
