"""The further processes of one pytest process, which start when they are needed and if they fit.

    pytest -- root: has imported torch, and has run nothing
                |-- collector: the new code's tests -- replicas, which run them
                '-- collector: the old code's tests -- replicas

Each is a fork of the one on its left. Where a fork would mislead, a collector is started afresh, or
becomes a replica itself.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.model.units import format_bytes
from pytest_opprof.replicas.child import Child, ReplicaDied, ReplicaError
from pytest_opprof.replicas.free_memory import available_bytes
from pytest_opprof.replicas.protocol import Done, Import, Ready, Reply, Request, Start, Suite

_LEAST_START_S = 60
_TRIES = 2  # for one request, since one failed start may be an accident
_FAILED_STARTS = 3  # in a row, after which a launch is given up
_ROOM_FOR_A_ROOT_BYTES = 2e9  # torch with CUDA's libraries takes up to 1 GB, and so will pytest


class Interpreter(NamedTuple):
    """All that decides how torch is imported."""

    python: str
    cwd: Path
    env: tuple[tuple[str, str], ...]
    sys_path: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """How to start the replicas of one version of the code."""

    python: str
    cwd: Path
    env: Mapping[str, str]
    start: Start
    interpreter: Interpreter | None = None  # of the root that it may be forked from
    forks: bool = True


class Seat(NamedTuple):
    """Names a replica. Those of one root share a hash seed and an address layout."""

    launch: Launch
    role: str
    root: int = 0


class _Collector(NamedTuple):
    child: Child
    can_fork: bool


class Pool:
    def __init__(self) -> None:
        #: The memory that a replica needs for the current test.
        self.process_bytes = 0
        #: Of each launch that asks for it, once it has collected.
        self.suites: dict[Launch, Suite] = {}
        self._roots: dict[tuple[Interpreter, int], Child | None] = {}  # None if it cannot serve
        self._importing: list[tuple[Interpreter, int]] = []
        self._with_compiler = False
        self._collectors: dict[tuple[Launch, int], _Collector] = {}
        self._replicas: dict[Seat, Child] = {}
        self._on_device: set[Seat] = set()
        self._unfit: set[Launch] = set()  # for a root
        self._no_room = ""
        self._cannot_start: dict[Launch, str] = {}  # why its last start failed
        self._failed_starts: Counter[Launch] = Counter()
        self._first_seed = random.Random().randrange(1 << 30)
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

    def start_root_early(self, interpreter: Interpreter) -> None:
        """It imports torch while pytest does."""
        if available_bytes() > _ROOM_FOR_A_ROOT_BYTES:
            self._start_root(interpreter, 0)

    def preload_compiler(self) -> None:
        """Once in each root, instead of in every replica that makes an optimizer."""
        if self._with_compiler:
            return
        self._with_compiler = True
        for key, root in self._roots.items():
            if root:
                root.send(Import(list(key[0].sys_path), compiler=True))
                self._importing.append(key)

    def wait_for_roots(self) -> None:
        """Due before any timing, which an import beside it would disturb."""
        for key in dict.fromkeys(self._importing):
            if root := self._roots[key]:
                reply = None
                with suppress(ReplicaError):  # a fresh start will say what is wrong
                    reply = root.receive(_LEAST_START_S)
                if not (isinstance(reply, Ready) and reply.can_fork):
                    self._close(root, wait=False)
                    self._roots[key] = None
            self._importing = [other for other in self._importing if other != key]

    def start(self, seats: Sequence[Seat], timeout_s: float) -> None:
        """Starts those that are missing, and waits, so that none starts up while another times."""
        self.wait_for_roots()
        failed_before = self._failed_starts.copy()

        def may_try(launch: Launch) -> bool:
            return self._failed_starts[launch] < min(_FAILED_STARTS, failed_before[launch] + _TRIES)

        missing = [seat for seat in seats if seat not in self._replicas]
        missing = missing[: self._make_room(len(missing), keep=seats)] if missing else []
        while missing := [s for s in missing if s not in self._replicas and may_try(s.launch)]:
            keys = dict.fromkeys((seat.launch, seat.root) for seat in missing)
            lacking = [key for key in keys if key not in self._collectors]
            self._collect(lacking[: os.cpu_count() or 1], max(timeout_s, _LEAST_START_S))
            for seat in missing:
                if (seat.launch, seat.root) in self._collectors:
                    self._seat(seat)

    @contextmanager
    def using(self, seats: Sequence[Seat]) -> Iterator[None]:
        """After any exception these replicas are in an unknown state, so they are replaced."""
        try:
            yield
        except BaseException as error:
            responsive = not isinstance(error, ReplicaError)
            replicas = [self._replicas.pop(seat) for seat in seats if seat in self._replicas]
            for replica in replicas if responsive else ():
                replica.interrupt()  # so that its fixtures are torn down
            for replica in replicas:
                self._close(replica, wait=responsive)
            raise

    def ask(self, seat: Seat, request: Request, timeout_s: float) -> Reply:
        """Of one that `start` was given. If it cannot answer, the reply says what became of it."""
        if seat not in self._replicas:
            return Done(lost=self.why_not_started(seat.launch))
        try:
            with self.using([seat]):
                reply = self._replicas[seat].ask(request, timeout_s)
        except ReplicaError as error:
            return Done(lost=str(error), crashed=isinstance(error, ReplicaDied))
        if isinstance(reply, Done) and reply.holds_device:
            self._on_device.add(seat)
        return reply

    def leave_device(self) -> None:
        """Due after each test, or the next would have less memory than under plain pytest."""
        self.stop(self._on_device.__contains__)
        self._on_device.clear()

    def can_fork_again(self, seat: Seat) -> bool:
        return (seat.launch, seat.root) in self._collectors

    def why_not_started(self, launch: Launch) -> str:
        return self._cannot_start[launch] if self._failed_starts[launch] else self._no_room

    def stop(self, unwanted: Callable[[Seat], bool]) -> None:
        """Their collectors stay, so that they can be forked again."""
        seats = list(filter(unwanted, self._replicas))
        self._stop([self._replicas.pop(seat) for seat in seats])

    def retire(self, unwanted: Callable[[Launch], bool]) -> None:
        """Stops their collectors too."""
        self.stop(lambda seat: unwanted(seat.launch))
        keys = [key for key in self._collectors if unwanted(key[0])]
        self._stop([self._collectors.pop(key).child for key in keys])

    def close(self) -> None:
        try:
            self.retire(lambda launch: True)
            for root in filter(None, self._roots.values()):
                self._close(root, wait=False)
        finally:
            self._roots, self._importing = {}, []
            if self._janitor is not None:
                self._tell_janitor("")
                self._janitor.communicate()
                self._janitor = self._folder = None

    def _make_room(self, wanted: int, keep: Sequence[Seat]) -> int:
        """How many of that many further replicas fit."""
        if wanted * self.process_bytes > available_bytes():
            self.stop(lambda seat: seat not in keep)
            self.retire(lambda launch: all(launch is not seat.launch for seat in keep))
        left_bytes = available_bytes()
        if wanted * self.process_bytes <= left_bytes:
            return wanted
        fitting, rest_bytes = divmod(max(left_bytes, 0), self.process_bytes)
        self._no_room = (
            f"a further process needs about {format_bytes(self.process_bytes)} of memory, and "
            f"only {format_bytes(rest_bytes)} is left"
        )
        return int(fitting)

    def _start_root(self, interpreter: Interpreter, number: int) -> None:
        key = interpreter, number
        if key in self._roots or sys.platform != "linux":
            return
        self._roots[key] = None
        with suppress(OSError):
            env = self._environment(dict(interpreter.env), interpreter.cwd, number)
            root = Child.start(interpreter.python, interpreter.cwd, env, self._new_folder())
            self._roots[key] = self._watch(root)
            root.send(Import(list(interpreter.sys_path), self._with_compiler))
            self._importing.append(key)

    def _collect(self, keys: Sequence[tuple[Launch, int]], timeout_s: float) -> None:
        """Side by side."""
        for launch, number in keys:
            if launch.interpreter and launch not in self._unfit:
                self._start_root(launch.interpreter, number)
        self.wait_for_roots()
        starting: dict[tuple[Launch, int], Child] = {}
        try:
            for key in keys:
                with self._noting_failure(key[0]):
                    starting[key] = self._start_collector(*key)
            for key, child in list(starting.items()):
                with self._noting_failure(key[0]):
                    if isinstance(reply := child.receive(timeout_s), Ready):
                        can_fork = reply.can_fork and key[0].forks
                        self._collectors[key] = _Collector(starting.pop(key), can_fork)
                        self.suites |= {key[0]: reply.suite} if reply.suite else {}
                    else:
                        self._unfit.add(key[0])
        finally:
            for child in starting.values():
                self._close(child, wait=False)

    def _start_collector(self, launch: Launch, number: int) -> Child:
        folder, env = self._new_folder(), self._environment(launch.env, launch.cwd, number)
        child = None
        if launch.interpreter and launch not in self._unfit:
            try:
                root = self._roots.get((launch.interpreter, number))
                child = root.fork(folder, folder / "log") if root else None
            except ReplicaError:
                self._unfit.add(launch)
        child = self._watch(child or Child.start(launch.python, launch.cwd, env, folder))
        places = {"cwd": str(launch.cwd), "temp_dir": str(folder / "tmp")}
        child.send(replace(launch.start, env=env, seed=self._first_seed + number, **places))
        return child

    def _seat(self, seat: Seat) -> None:
        collector = self._collectors.pop(key := (seat.launch, seat.root))
        with self._noting_failure(seat.launch):
            child = collector.child
            if collector.can_fork:
                try:
                    child = self._watch(child.fork(self._new_folder(), child.log))
                except BaseException:
                    self._close(collector.child, wait=False)
                    raise
                self._collectors[key] = collector
            self._replicas[seat] = child
            del self._failed_starts[seat.launch]

    @contextmanager
    def _noting_failure(self, launch: Launch) -> Iterator[None]:
        try:
            yield
        except (ReplicaError, OSError) as error:
            self._failed_starts[launch] += 1
            self._cannot_start[launch] = (
                f"a replica could not be started: {error}"
                if isinstance(error, OSError)
                else f"{error} while starting"
            )

    def _environment(self, given: Mapping[str, str], cwd: Path, root: int) -> dict[str, str]:
        env = {**given, "PWD": str(cwd)}  # which make and shells go by
        if not env.get("PYTHONHASHSEED", "").isdecimal():
            # So that sets have one order within a pair, and another under the next root.
            env["PYTHONHASHSEED"] = str(self._first_seed + root)
        return env

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="process-", dir=self.folder))

    def _watch(self, child: Child) -> Child:
        self._tell_janitor(f"+{child.pid}")
        return child

    def _stop(self, children: Sequence[Child]) -> None:
        for child in children:
            child.ask_to_stop()
        for child in children:
            self._close(child, wait=True)

    def _close(self, child: Child, *, wait: bool) -> None:
        child.close(wait=wait)
        self._tell_janitor(f"-{child.pid}")

    def _tell_janitor(self, line: str) -> None:
        if self._janitor is not None and self._janitor.stdin is not None:
            with suppress(OSError):
                self._janitor.stdin.write(f"{line}\n".encode())
