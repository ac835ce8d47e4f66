"""What pytest and its further processes say to each other, a line of JSON at a time.

A process goes through up to three stages. `Import` makes it a root, `Start` has it collect the
tests, and `Run` makes it a replica. At the first two, it can `Fork` instead of going on.
"""

from __future__ import annotations

import functools
import re
from typing import IO, Any

import msgspec
from msgspec import Struct

from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.record.plan import Pass
from pytest_opprof.run.measured import Measured

# Marks our lines, since an interpreter may print others while it starts.
_MARK = b"opprof:"


class Import(Struct, tag=True):
    sys_path: list[str]
    compiler: bool = False  # which any optimizer imports too


class Fork(Struct, tag=True):
    folder: str  # holds the child's two named pipes


class Poll(Struct, tag=True):
    pid: int  # of a fork, whose status only its parent can learn


class Start(Struct, tag=True):
    """How to collect the same tests."""

    args: list[str]
    sys_path: list[str]
    files: list[str] | None  # None for whatever the arguments select
    options: dict[str, Any] = {}  # pytest options to set, such as another plugin's seed
    roots: Roots | None = None  # for code that is not the work tree's
    variables: dict[str, str] = {}  # to set again, whatever the project's conftest.py has set
    describe: bool = False  # answer with a `Suite`
    cwd: str = ""
    env: dict[str, str] = {}
    temp_dir: str = ""
    seed: int = 0  # for the random data that is made while modules are imported


class MeasurementRequest(Struct):
    """A measurement that another process has taken."""

    name: str | None
    figures: dict[str, Any]  # for the test to read, so that the replica need not profile
    device: str | None  # None to find it anew
    threads: int | None
    cold_cache: bool
    warm_steps: int | None
    wanted: bool  # if not, its step runs once, unmeasured
    uneven: bool = False  # slow steps recur, so that none may go untimed between rounds


class Run(Struct, tag=True):
    test: str
    defaults: dict[str, Any]  # for the marker's arguments
    passes: frozenset[Pass]
    measurements: list[MeasurementRequest] | None = None  # None for the test's first run
    in_turns: bool = False  # wait for a Turn before each round
    seed: int | None = None  # for random numbers, so that both sides of a pair get the same data
    shift_heap: bool = False


class Turn(Struct, tag=True):
    batch: int
    core: int | None


class Finish(Struct, tag=True):
    """No more timed turns: go on with the test."""

    time_alone: bool = False


class Stop(Struct, tag=True):
    """Said outright, because a forked child of the parent can keep the pipe open."""


class Suite(Struct):
    """What the arguments select, and how the project's configuration says to measure it."""

    rootdir: str
    tests: list[str]
    errors: list[str]  # of collection
    defaults: dict[str, Any]
    runs: int | None
    work_only: bool
    timeout_s: float | None


class Ready(Struct, tag=True):
    can_fork: bool
    suite: Suite | None = None


class Unfit(Struct, tag=True):
    """This code would have imported torch otherwise than the root did, so it must start afresh."""


class Forked(Struct, tag=True):
    pid: int


class Exited(Struct, tag=True):
    status: int | None  # None while it runs


class Waiting(Struct, tag=True):
    batch: int
    step_us: float = 0.0  # in the last turn


class Done(Struct, tag=True):
    measured: list[Measured] = []
    failure: str | None = None  # what became of the test
    lost: str | None = None  # what became of the replica
    crashed: bool = False
    absent: bool = False  # there is no such test
    leak: str | None = None  # a module that came from the wrong side
    stale_build: str | None = None  # one that was built from the other side's native source
    missed: str | None = None  # a file that was too large to copy, and that the code looked for
    holds_device: bool = False  # its fixtures, or a failed test's traceback, may take memory there
    took_s: float = 0.0
    pid: int = 0

    @property
    def out_of_memory(self) -> bool:
        """On a device. Every backend words it so, whichever exception it raises."""
        why = self.failure or ("" if self.lost is None or "signal" in self.lost else self.lost)
        return bool(re.search(r"(?i)out ?of ?memory|ALLOC_FAILED", why))


Request = Import | Fork | Poll | Start | Run | Turn | Finish | Stop
Reply = Ready | Unfit | Forked | Exited | Waiting | Done


def send(pipe: IO[bytes], message: Request | Reply) -> None:
    pipe.write(b"\n" + _MARK + msgspec.json.encode(message) + b"\n")
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    """The next message, or None when the other end has gone."""
    for line in pipe:
        if line.startswith(_MARK) and line.endswith(b"\n"):
            return _decoder(kind).decode(line[len(_MARK) :])
    return None


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Making one takes longer than a short turn does."""
    return msgspec.json.Decoder(kind)
