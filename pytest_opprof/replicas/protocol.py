"""What a replica and its parent say to each other, a line of JSON at a time."""

from __future__ import annotations

from typing import IO, Any

import msgspec
from msgspec import Struct

from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.run.measured import Measured

# Marks our lines, since an interpreter may print others while it starts.
_MARK = b"opprof:"


class Start(Struct):
    """The parent's first message: how to collect the same tests."""

    args: list[str]
    sys_path: list[str]
    files: list[str]
    temp_dir: str
    defaults: dict[str, Any]
    work_only: bool
    options: dict[str, Any] = {}  # pytest options to set, such as another plugin's seed
    preload: bool = False  # import now what some test is likely to import later
    roots: Roots | None = None  # on the other side of a paired run
    variables: dict[str, str] = {}  # to set again, whatever the project's conftest.py has set
    in_pairs: bool = False


class MeasurementRequest(Struct):
    """A measurement that the parent has taken."""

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
    measurements: list[MeasurementRequest]
    profile: bool = False
    thorough: bool = False  # find lines, and count what a few steps on one thread do not show
    in_turns: bool = False  # wait for a Turn before each round
    untimed: bool = False
    seed: int | None = None  # for random numbers, so that both sides of a pair get the same data


class Turn(Struct, tag=True):
    batch: int
    core: int | None


class Finish(Struct, tag=True):
    """No more timed turns: go on with the test."""

    time_alone: bool = False


class Stop(Struct, tag=True):
    """Said outright, because a forked child of the parent can keep the pipe open."""


class Ready(Struct, tag=True):
    pass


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


Request = Run | Turn | Finish | Stop
Reply = Ready | Waiting | Done


def send(pipe: IO[bytes], message: Struct) -> None:
    pipe.write(b"\n" + _MARK + msgspec.json.encode(message) + b"\n")
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    """The next message, or None when the other end has gone."""
    for line in pipe:
        if line.startswith(_MARK) and line.endswith(b"\n"):
            return msgspec.json.decode(line[len(_MARK) :], type=kind)
    return None
