"""One measurement at a time on each device, across all of this user's processes on the host."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from pytest_opprof.store.names import safe_name


def _folder() -> Path:
    if chosen := os.environ.get("OPPROF_LOCK_DIR"):
        return Path(chosen)
    user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
    return Path(tempfile.gettempdir()) / f"pytest-opprof-{safe_name(user)}"


class DeviceLock:
    """The operating system releases these locks when a process dies, so none goes stale."""

    def __init__(self, on_wait: Callable[[str], None]) -> None:
        self._folder = _folder()
        self._on_wait = on_wait
        self._held: dict[str, filelock.BaseFileLock] = {}

    def hold(self, names: Iterable[str]) -> None:
        """Holds these devices and no others."""
        wanted = sorted(set(names))
        if wanted == list(self._held):
            return
        # Letting go first, and taking them in one order, rules out a deadlock.
        self.release()
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in wanted:
            self._on_wait(f"waiting for {name}, which another test is measuring")
            lock = filelock.FileLock(self._folder / f"{safe_name(name)}.lock", thread_local=False)
            lock.acquire(poll_interval=0.02)
            self._held[name] = lock

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()
