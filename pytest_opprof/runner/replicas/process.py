"""The parent's handle on one replica."""

from __future__ import annotations

import contextlib
import queue
import signal
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from pytest_opprof.runner.replicas import protocol
from pytest_opprof.runner.replicas.janitor import kill_group
from pytest_opprof.runner.replicas.protocol import Reply, Request, Start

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
