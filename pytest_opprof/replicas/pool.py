"""The replicas of one pytest process: started when needed and if they fit, kept to the end."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import queue
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from pytest_opprof.model.units import format_bytes
from pytest_opprof.model.work import Work
from pytest_opprof.record.process_state import resident_bytes
from pytest_opprof.replicas import protocol
from pytest_opprof.replicas.janitor import kill_group
from pytest_opprof.replicas.protocol import Done, Reply, Request, Start

# By version of control groups: the folder, its limit, its use, and the cache that is in its use.
_CONTROL_GROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def process_bytes(works: Iterable[Work]) -> int:
    """What another process needs for this test: as much as this one holds, and a step's peak."""
    peaks = (work.median("peak_bytes") or 0 for work in works if not work.kernels)
    return resident_bytes() + max(peaks, default=0)


def available_bytes(root: Path = Path("/")) -> float:
    """The least that is left to the machine, or to any control group that holds this process."""
    left = [math.inf]
    with suppress(OSError, ValueError):
        left.append(1024 * _field(root / "proc/meminfo", "MemAvailable:"))
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for name, limit, used, cache in _CONTROL_GROUPS:
                for below in (group, *group.parents) if name == controller else ():
                    folder = root / "sys/fs/cgroup" / name / below
                    with suppress(OSError, ValueError):  # no limit is written as "max"
                        free = int((folder / limit).read_text()) - int((folder / used).read_text())
                        left.append(free + _field(folder / "memory.stat", cache))
    return min(left)


def _field(path: Path, name: str) -> int:
    found = re.search(rf"(?m)^{name} +(\d+)", path.read_text())
    return int(found[1] if found else "")


_TEARDOWN_S = 10


class ReplicaError(Exception):
    """A replica gave no sample. The message says why."""


class ReplicaDied(ReplicaError):
    """Its process ended without an answer."""


@dataclass(frozen=True)
class Launch:
    python: str
    cwd: Path
    env: Mapping[str, str]
    start: Start


class Replica:
    def __init__(self, launch: Launch, folder: Path) -> None:
        folder.mkdir()
        self._log = folder / "log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [launch.python, str(Path(__file__).with_name("main.py"))],
                cwd=launch.cwd,
                env={**launch.env, "PWD": str(launch.cwd)},  # which make and shells go by
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Its own group, so that whatever it starts can be killed with it.
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="opprof replica", daemon=True).start()
        self.send(replace(launch.start, temp_dir=str(folder / "tmp")))

    def send(self, message: Start | Request) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # a dead replica is reported by receive()
            if not self._process.stdin.closed:
                protocol.send(self._process.stdin, message)

    def receive(self, timeout_s: float) -> Reply:
        try:
            reply = self._replies.get(timeout=min(timeout_s, threading.TIMEOUT_MAX))
        except queue.Empty:
            if self._is_building():
                return self.receive(timeout_s)
            raise ReplicaError(
                f"a replica hung for {timeout_s:.0f} s (--opprof-replica-timeout allows more)"
            ) from None
        if reply is None:
            raise ReplicaDied(f"a replica {self._cause_of_death()}")
        return reply

    def ask_to_stop(self) -> None:
        assert self._process.stdin is not None
        self.send(protocol.Stop())
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def interrupt(self) -> None:
        """As Ctrl-C does, which cannot reach a process in a group of its own."""
        with contextlib.suppress(OSError, ValueError):  # Windows has no such signal
            self._process.send_signal(signal.SIGINT)
        self.ask_to_stop()

    def close(self, *, wait: bool) -> None:
        """With `wait`, its fixtures get time to tear down."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TEARDOWN_S if wait else 0)
        finally:
            kill_group(self.pid)
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _is_building(self) -> bool:
        """The old side builds its own C++ extensions, which this side may have found built."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
            return any(child.name().startswith("ninja") for child in children)
        return False

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe, contextlib.suppress(msgspec.DecodeError):
            while (reply := protocol.receive(pipe, Reply)) is not None:
                self._replies.put(reply)
        self._replies.put(None)

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(_TEARDOWN_S)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            return f"crashed with signal {-status}" + (", perhaps out of memory" * (status == -9))
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line.strip() for line in lines if "Error" in line or "error:" in line]
        return f"exited with status {status}" + (f" ({errors[-1][:300]})" if errors else "")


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
