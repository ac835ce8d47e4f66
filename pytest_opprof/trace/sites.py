"""Places in the user's code, as recording finds them."""

from __future__ import annotations

from typing import NamedTuple

from pytest_opprof.trace.model import Trace


class Place(NamedTuple):
    source: str  # such as "model.py:41"
    code: str  # the text of that line


class Site(NamedTuple):
    source: str
    code: str
    module: str  # such as "blocks.*.attn"


class Marked(NamedTuple):
    """Steps whose operators each hold a mark with an index into `sites`."""

    trace: Trace
    sites: list[Site]


class PythonTime(NamedTuple):
    """Of a function or of one of its lines, per step."""

    name: str
    source: str
    code: str
    calls: int
    time_us: float
    library: str = ""  # its package, unless it is the user's own
