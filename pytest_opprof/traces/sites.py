"""Places in the user's code, as recording finds them."""

from __future__ import annotations

from typing import NamedTuple

from pytest_opprof.traces.events import Trace


class Place(NamedTuple):
    source: str  # such as "model.py:41"
    code: str  # the text of that line


class Call(NamedTuple):
    function: str
    source: str
    code: str


class Definition(NamedTuple):
    """Where a function that ran is on this machine's disk."""

    function: str
    file: str  # as it is shown
    filename: str


class Site(NamedTuple):
    source: str
    code: str
    module: str  # such as "blocks.*.attn"
    path: tuple[Call, ...] = ()  # outermost first
    in_library: bool = False  # the last of those is in an installed package
    arguments: tuple[tuple[str, str], ...] = ()
    compiled: bool = False  # it is inside a function that was given to torch.compile
    fused: tuple[Site, ...] = ()  # of a generated kernel: all that went into it

    @property
    def innermost(self) -> Call:
        return self.path[-1] if self.path else Call("", self.source, self.code)


class GraphLines(NamedTuple):
    """What Inductor says went into the kernels of one graph."""

    compile_id: str
    kernels: list[tuple[str, set[str]]]  # in running order: a name, and lines such as "model.py:41"


class Marked(NamedTuple):
    """Steps whose operators each hold a mark with an index into `sites`."""

    trace: Trace
    sites: list[Site]
    checkpoints: list[str]  # the callers of activation checkpointing
    files: set[str]  # whose code led to an operator


class PythonTime(NamedTuple):
    """Of a function or of one of its lines, per step."""

    name: str
    source: str
    code: str
    calls: int
    time_us: float
    library: str = ""  # its package, unless it is the user's own
    python_calls: int = 0
    callers: tuple[Call, ...] = ()  # the way on which it is called most, outermost first
    noise_us: float = 0.0


class PythonProfile(NamedTuple):
    functions: list[PythonTime]  # the slowest and the busiest
    calls: int
    step_us: float
    files: set[str]  # whose code ran
    definitions: set[Definition]
