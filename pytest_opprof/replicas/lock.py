"""One measurement at a time on each device, across all of this user's processes on the host.

A lock file keeps the others out. Beside it is a folder of numbered tickets, which serves waiters
in the order that they came and says who is ahead. The operating system releases both when a
process dies, so none goes stale.
"""

from __future__ import annotations

import getpass
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from pytest_opprof.baselines.folder import safe_name
from pytest_opprof.model.units import printable

_POLL_S = 0.02


def _folder() -> Path:
    if chosen := os.environ.get("OPPROF_LOCK_DIR"):
        return Path(chosen)
    user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
    return Path(tempfile.gettempdir()) / f"pytest-opprof-{safe_name(user)}"


class DeviceLock:
    def __init__(self, on_wait: Callable[[str], None]) -> None:
        self._folder = _folder()
        self._on_wait = on_wait
        self._names: list[str] = []
        self._held = ExitStack()

    def hold(self, names: Iterable[str], test: str) -> None:
        """Holds these devices and no others."""
        wanted = sorted(set(names))
        if wanted == self._names:
            return
        # Letting go first, and taking them in one order, rules out a deadlock.
        self.release()
        for name in wanted:
            with suppress(OSError):  # on a full disk, measuring out of turn beats not measuring
                self._take(name, f"{test} in {os.getcwd()} (process {os.getpid()})")
        self._names = wanted

    def release(self) -> None:
        self._names = []
        self._held.close()

    def _take(self, name: str, holder: str) -> None:
        queue = self._folder / f"{safe_name(name)}.queue"
        queue.mkdir(parents=True, exist_ok=True)
        mine = self._held.enter_context(_ticket(queue, holder))
        while ahead := list(_live_tickets(queue, before=mine)):
            others = f", and {len(ahead) - 1} more waiting" if ahead[1:] else ""
            self._on_wait(f"waiting for {name}, held by {printable(ahead[0])}{others}")
            threading.Event().wait(_POLL_S)
        self._on_wait(f"waiting for {name}, which another test is measuring")
        self._held.enter_context(
            _lock(self._folder / safe_name(name)).acquire(poll_interval=_POLL_S)
        )


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{path}.lock", thread_local=False)


@contextmanager
def _ticket(queue: Path, holder: str) -> Iterator[Path]:
    last = max((int(path.name.partition("-")[0]) for path in queue.glob("*.ticket")), default=0)
    ticket = queue / f"{last + 1:012}-{uuid.uuid4().hex}.ticket"
    try:
        with _lock(ticket):  # before it exists, or it would look abandoned
            ticket.write_text(holder, errors="replace")
            yield ticket
    finally:
        _remove(ticket)


def _live_tickets(queue: Path, before: Path) -> Iterator[str]:
    for ticket in sorted(path for path in queue.glob("*.ticket") if path < before):
        try:
            _lock(ticket).acquire(blocking=False).lock.release()
        except filelock.Timeout:
            with suppress(FileNotFoundError):
                yield ticket.read_text(errors="replace") or "another test"
        else:
            _remove(ticket)


def _remove(ticket: Path) -> None:
    for path in (ticket, Path(f"{ticket}.lock")):
        with suppress(OSError):
            path.unlink()
