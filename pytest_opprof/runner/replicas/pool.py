"""The replicas of one pytest process: started when first needed, kept until the run ends."""

from __future__ import annotations

import dataclasses
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_opprof.model.units import format_bytes
from pytest_opprof.runner.replicas.memory import available_bytes
from pytest_opprof.runner.replicas.process import Launch, Replica, ReplicaDied, ReplicaError
from pytest_opprof.runner.replicas.protocol import Done, Reply, Request

Slot = tuple[str, int]  # a side and a number
ALONE = "alone"  # this checkout, started as pytest was, for samples that are stored or held to them
THIS_SIDE = "this side"  # this checkout, started as an old side is, for pairs

_LEAST_START_S = 60
_FAILED_STARTS = 3  # in a row, after which a side is given up; one or two may be an accident


class Pool:
    def __init__(self) -> None:
        #: How to start each side's replicas.
        self.launches: dict[str, Launch] = {}
        #: The memory that a replica needs for the current test.
        self.process_bytes = 0
        self._no_room = ""
        self._replicas: dict[Slot, Replica] = {}
        self._cannot_start: dict[str, str] = {}  # by side, why its last start failed
        self._failed_starts: Counter[str] = Counter()
        self._first_seed = random.Random().randrange(1 << 30)
        self._started = 0
        self._temp_root = tempfile.gettempdir()
        self._folder: Path | None = None
        self._janitor: subprocess.Popen[bytes] | None = None

    @property
    def folder(self) -> Path:
        """A temporary folder that goes when this process does, however it ends."""
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="opprof-", dir=self._temp_root)).resolve()
            script = Path(__file__).with_name("janitor.py")
            self._janitor = subprocess.Popen(
                [sys.executable, "-I", "-S", str(script), str(self._folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        return self._folder

    def start(self, slots: Sequence[Slot], timeout_s: float) -> None:
        """Starts those that are missing, and waits, so that none starts up while another times."""
        for _ in range(2):
            self._start_missing(slots, timeout_s)

    def _start_missing(self, slots: Sequence[Slot], timeout_s: float) -> None:
        wanted = (slot for slot in slots if self._failed_starts[slot[0]] < _FAILED_STARTS)
        missing = [slot for slot in wanted if slot not in self._replicas]
        if not missing:
            return
        missing = missing[: self._make_room(len(missing), keep=slots)]
        at_once = os.cpu_count() or 1
        for first in range(0, len(missing), at_once):
            batch = missing[first : first + at_once]
            with self.using(batch):
                for slot in batch:
                    self._spawn(slot)
                for slot in filter(self._replicas.__contains__, batch):
                    try:
                        self._replicas[slot].receive(max(timeout_s, _LEAST_START_S))
                    except ReplicaError as error:
                        self._note_failed_start(slot, f"{error} while starting")
                        self._discard(slot, wait=False)
                    else:
                        del self._failed_starts[slot[0]]

    def _note_failed_start(self, slot: Slot, why: str) -> None:
        self._failed_starts[slot[0]] += 1
        self._cannot_start[slot[0]] = why

    @contextmanager
    def using(self, slots: Sequence[Slot]) -> Iterator[None]:
        """After any exception these replicas are in an unknown state, so they are replaced."""
        try:
            yield
        except BaseException as error:
            responsive = not isinstance(error, ReplicaError)
            for slot in filter(self._replicas.__contains__, slots) if responsive else ():
                self._replicas[slot].interrupt()  # so that its fixtures are torn down
            for slot in slots:
                self._discard(slot, wait=responsive)
            raise

    def ask(self, slot: Slot, request: Request, timeout_s: float) -> Reply:
        """Of one that `start` was given. If it cannot answer, the reply says what became of it."""
        if slot not in self._replicas:
            failed = self._failed_starts[slot[0]]
            return Done(lost=self._cannot_start[slot[0]] if failed else self._no_room)
        try:
            with self.using([slot]):
                self._replicas[slot].send(request)
                return self._replicas[slot].receive(timeout_s)
        except ReplicaError as error:
            return Done(lost=str(error), crashed=isinstance(error, ReplicaDied))

    def stop(self, unwanted: Callable[[Slot], bool]) -> None:
        slots = list(filter(unwanted, self._replicas))
        for slot in slots:
            self._replicas[slot].ask_to_stop()
        for slot in slots:
            self._discard(slot, wait=True)

    def close(self) -> None:
        try:
            self.stop(lambda slot: True)
        finally:
            if self._janitor is not None:
                self._tell_janitor("")
                self._janitor.communicate()
                self._janitor = self._folder = None

    def _make_room(self, wanted: int, keep: Sequence[Slot]) -> int:
        """How many of that many further replicas fit."""
        if wanted * self.process_bytes > available_bytes():
            self.stop(lambda slot: slot not in keep)
        left_bytes = available_bytes()
        if wanted * self.process_bytes <= left_bytes:
            return wanted
        fitting, rest_bytes = divmod(max(left_bytes, 0), self.process_bytes)
        self._no_room = (
            f"a further process needs about {format_bytes(self.process_bytes)} of memory, and "
            f"only {format_bytes(rest_bytes)} is left"
        )
        return int(fitting)

    def _spawn(self, slot: Slot) -> None:
        self._started += 1
        launch = self.launches[slot[0]]
        if not launch.env.get("PYTHONHASHSEED", "").isdecimal():
            # By its number, so that sets have one order within a pair, and another in the next.
            env = {**launch.env, "PYTHONHASHSEED": str(self._first_seed + slot[1])}
            launch = dataclasses.replace(launch, env=env)
        try:
            replica = Replica(launch, self.folder / f"replica-{self._started}")
        except OSError as error:
            self._note_failed_start(slot, f"a replica could not be started: {error}")
        else:
            self._replicas[slot] = replica
            self._tell_janitor(f"+{replica.pid}")

    def _discard(self, slot: Slot, *, wait: bool) -> None:
        if (replica := self._replicas.pop(slot, None)) is not None:
            replica.close(wait=wait)
            self._tell_janitor(f"-{replica.pid}")

    def _tell_janitor(self, line: str) -> None:
        if self._janitor is not None and self._janitor.stdin is not None:
            with suppress(OSError):
                self._janitor.stdin.write(f"{line}\n".encode())
