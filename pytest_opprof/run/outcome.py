"""What a test sends to the controller, and the id under which it does."""

from __future__ import annotations

import pytest
from msgspec import Struct

from pytest_opprof.judge.result import Result
from pytest_opprof.model.record import Record


def stable_id(item: pytest.Item) -> str:
    """The node id, without the "@group" that xdist up to 3.8 adds under --dist=loadgroup."""
    groups = {
        str(marker.args[0] if marker.args else marker.kwargs.get("name", "default"))
        for marker in item.iter_markers("xdist_group")
    }
    nodeid = item.nodeid.removesuffix("@" + "_".join(sorted(groups))) if groups else item.nodeid
    return nodeid.encode(errors="backslashreplace").decode()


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
