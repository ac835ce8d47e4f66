"""One further process, seen from pytest. It is started afresh, or forked from another."""

from __future__ import annotations

import os
import queue
import re
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

import msgspec
import psutil

from pytest_opprof.record.clock import Clock
from pytest_opprof.replicas import protocol
from pytest_opprof.replicas.janitor import kill_group
from pytest_opprof.replicas.protocol import Exited, Fork, Forked, Poll, Reply, Request, Stop

_TEARDOWN_S = 10
_FORK_S = 60  # it takes milliseconds, unless the machine is swapping
_POLL_S = 0.002


class ReplicaError(Exception):
    """A replica gave no sample. The message says why."""


class ReplicaDied(ReplicaError):
    """Its process ended without an answer."""


class _Process(Protocol):
    """The part of `subprocess.Popen` that a fork can offer too."""

    pid: int

    def wait(self, timeout: float | None = None) -> int: ...

    def send_signal(self, number: int, /) -> None: ...


class _Fork:
    def __init__(self, pid: int, parent: Child) -> None:
        self.pid = pid
        self._parent = parent
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        began_s = Clock.real_s()
        while (status := self._poll()) is None:
            if timeout is not None and Clock.real_s() - began_s >= timeout:
                raise subprocess.TimeoutExpired("a fork", timeout)
            threading.Event().wait(_POLL_S)
        return status

    def send_signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def _poll(self) -> int | None:
        if self._status is None:
            try:
                reply = self._parent.ask(Poll(self.pid), _FORK_S)
            except ReplicaError:
                reply = None
            self._status = reply.status if isinstance(reply, Exited) else -signal.SIGKILL
        return self._status


class Child:
    def __init__(
        self, process: _Process, requests: IO[bytes], replies: IO[bytes], log: Path
    ) -> None:
        self.pid = process.pid
        self.log = log
        self._process = process
        self._requests = requests
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._unanswered = 0
        reader = threading.Thread(target=self._read, args=[replies], name="opprof replica")
        reader.daemon = True
        reader.start()

    @classmethod
    def start(cls, python: str, cwd: Path, env: Mapping[str, str], folder: Path) -> Child:
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [python, str(Path(__file__).with_name("main.py"))],
                cwd=cwd,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Its own group, so that whatever it starts can be killed with it.
                start_new_session=True,
            )
        assert process.stdin is not None
        assert process.stdout is not None
        return cls(process, process.stdin, process.stdout, folder / "log")

    def fork(self, folder: Path, log: Path) -> Child:
        paths = folder / "requests", folder / "replies"
        for path in paths:
            os.mkfifo(path)
        # Opening one end of a named pipe waits for the other, unless somebody holds both.
        with paths[0].open("r+b", buffering=0), paths[1].open("r+b", buffering=0):
            reply = self.ask(Fork(str(folder)), _FORK_S)
            assert isinstance(reply, Forked)
            return Child(_Fork(reply.pid, self), paths[0].open("wb"), paths[1].open("rb"), log)

    def send(self, request: Request) -> None:
        self._unanswered += 1
        with suppress(OSError):  # a dead process is reported by receive()
            if not self._requests.closed:
                protocol.send(self._requests, request)

    def receive(self, timeout_s: float) -> Reply:
        """The answer to the last request. Those to earlier ones, cut off by Ctrl-C, are dropped."""
        while True:
            try:
                reply = self._replies.get(timeout=min(timeout_s, threading.TIMEOUT_MAX))
            except queue.Empty:
                if self._is_building():
                    continue
                raise ReplicaError(
                    f"a replica hung for {timeout_s:.0f} s (--opprof-replica-timeout allows more)"
                ) from None
            if reply is None:
                self._replies.put(None)
                raise ReplicaDied(f"a replica {self._cause_of_death()}")
            self._unanswered -= 1
            if self._unanswered <= 0:
                return reply

    def ask(self, request: Request, timeout_s: float) -> Reply:
        self.send(request)
        return self.receive(timeout_s)

    def ask_to_stop(self) -> None:
        self.send(Stop())
        with suppress(OSError):
            self._requests.close()

    def interrupt(self) -> None:
        """As Ctrl-C does, which cannot reach a process in a group of its own."""
        with suppress(OSError, ValueError):  # Windows has no such signal
            self._process.send_signal(signal.SIGINT)
        self.ask_to_stop()

    def close(self, *, wait: bool) -> None:
        """With `wait`, its fixtures get time to tear down."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TEARDOWN_S if wait else 0)
        finally:
            kill_group(self.pid)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_TEARDOWN_S)
        with suppress(OSError):
            self._requests.close()

    def _is_building(self) -> bool:
        """The old side builds its own C++ extensions, which this side may have found built."""
        with suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
            return any(child.name().startswith("ninja") for child in children)
        return False

    def _read(self, replies: IO[bytes]) -> None:
        with replies, suppress(msgspec.DecodeError):
            while (reply := protocol.receive(replies, Reply)) is not None:
                self._replies.put(reply)
        self._replies.put(None)

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(_TEARDOWN_S)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            hint = ", perhaps out of memory" if status == -9 else ""
            return f"crashed with signal {-status}{hint}"
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        errors = [line.strip() for line in lines if re.search("Error|error:|ERROR:", line)]
        return f"exited with status {status}" + (f" ({errors[-1][:300]})" if errors else "")
