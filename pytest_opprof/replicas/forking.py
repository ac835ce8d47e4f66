"""The inside of a fork server: it forks on request, and knows when a fork would mislead."""

from __future__ import annotations

import atexit
import builtins
import os
import pkgutil
import random
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from pytest_opprof.record.plan import CACHE_VARIABLE
from pytest_opprof.replicas import protocol
from pytest_opprof.replicas.protocol import Exited, Fork, Forked, Poll, Reply, Request

# Modules of torch that a root may have imported ahead of the project read these as they load.
_READ_BY_TORCH = ("TORCH", "PYTORCH", "TRITON", "INDUCTOR")
_HARMLESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/tty", "/dev/pts/")


class Channel:
    """The pipes to the parent."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        #: The folder that the parent made for this process, if it is a fork.
        self.folder: Path | None = None
        self._requests = requests
        self._replies = replies

    def send(self, reply: Reply) -> None:
        protocol.send(self._replies, reply)

    def receive(self) -> Request | None:
        """Serves any forks that are asked for first. Each of those returns here too."""
        while True:
            request: Request | None = protocol.receive(self._requests, Request)
            if isinstance(request, Fork):
                self._fork(Path(request.folder))
            elif isinstance(request, Poll):
                pid, status = os.waitpid(request.pid, os.WNOHANG)
                self.send(Exited(os.waitstatus_to_exitcode(status) if pid else None))
            else:
                return request

    def _fork(self, folder: Path) -> None:
        pipes = (folder / "requests").open("rb"), (folder / "replies").open("wb")
        _flush()
        random_state = random.getstate()
        if pid := os.fork():
            for pipe in pipes:
                pipe.close()
            self.send(Forked(pid))
            return
        random.setstate(random_state)  # Python seeds a fork anew, undoing the project's own seed
        os.setsid()  # so that whatever it starts can be killed with it
        self._requests.close()
        self._replies.close()
        self.folder, (self._requests, self._replies) = folder, pipes
        _forget_exit_handlers()


def _forget_exit_handlers() -> None:
    """They would clean up what the parent still uses."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def end_fork(status: int) -> NoReturn:
    """Without going back through the parent's frames, or taking torch apart, which is slow."""
    try:
        atexit._run_exitfuncs()
        _flush()
    finally:
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def open_files() -> set[str]:
    """Those that forks could not share: devices, sockets, pipes, and files that are being read."""
    found = set()
    for link in Path("/proc/self/fd").glob("*") if sys.platform == "linux" else ():
        with suppress(OSError):
            target, is_readable = os.readlink(link), link.lstat().st_mode & 0o400
            is_file = link.is_file()
            is_output = is_file and (not is_readable or target.endswith("(deleted)"))
            if not (is_output or link.is_dir() or target.startswith(_HARMLESS_DEVICES)):
                found.add(target)
    return found


def can_fork(files_before: set[str]) -> bool:
    """A fork loses threads and a device, and would share open files and child processes."""
    if sys.platform != "linux" or open_files() - files_before:
        return False
    try:
        if (process := psutil.Process()).children():
            return False
        # Some threads, such as OpenBLAS's, are stopped for a fork and start again by themselves.
        if process.num_threads() > 1:
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        return process.num_threads() == 1
    except (OSError, psutil.Error):
        return False


class ImportWatch:
    """Notices if the project prepares for an import that the root has done already."""

    def __init__(self, give_up: Callable[[], NoReturn]) -> None:
        self._give_up = give_up
        self._packages = (
            sys.modules.keys() - sys.stdlib_module_names - {"pytest_opprof", "__main__"}
        )
        self._sys_path = set(sys.path)
        self._variables = dict(os.environ)
        self._import = builtins.__import__
        self._torch_imported = False

    def begin(self) -> None:
        self._variables = dict(os.environ)
        builtins.__import__ = self._watched_import

    def end(self) -> None:
        """Call once the tests are collected."""
        self._at_torch_import()
        if any(name.startswith(_READ_BY_TORCH) for name in self._changed() - {CACHE_VARIABLE}):
            self._give_up()
        added = [os.fspath(folder) for folder in sys.path if folder not in self._sys_path]
        if any(module.name in self._packages for module in pkgutil.iter_modules(added)):
            self._give_up()  # the project has its own version of one

    def _watched_import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "torch":
            self._at_torch_import()
        return self._import(name, *args, **kwargs)

    def _at_torch_import(self) -> None:
        if self._torch_imported:
            return
        self._torch_imported = True
        if builtins.__import__ == self._watched_import:
            builtins.__import__ = self._import
        if any(not name.startswith(("PYTEST_", "OPPROF_")) for name in self._changed()):
            self._give_up()

    def _changed(self) -> set[str]:
        return {name for name, _ in self._variables.items() ^ os.environ.items()}
