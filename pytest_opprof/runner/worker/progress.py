"""Says what is going on when a test measures for a long time."""

from __future__ import annotations

import os
import threading

_FIRST_AFTER_S = 10
_EVERY_S = 20


class Progress:
    """Writes from a thread of its own, since one step may take minutes."""

    def __init__(self, *, quiet: bool) -> None:
        # Created while pytest's capture is off, so this copy leads to the terminal.
        self._fd = None if quiet else os.dup(2)
        self._phase = ""
        self._done: threading.Event | None = None
        self._thread: threading.Thread | None = None

    def say(self, phase: str) -> None:
        self._phase = phase

    def start(self, test: str) -> None:
        if self._fd is not None and self._thread is None:
            self._done = threading.Event()
            arguments = (self._fd, test, self._done)
            self._thread = threading.Thread(
                target=self._report, args=arguments, name="opprof progress", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None and self._done is not None:
            self._done.set()
            self._thread.join()
            self._thread = None

    def close(self) -> None:
        self.stop()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _report(self, fd: int, test: str, done: threading.Event) -> None:
        elapsed_s, wait_s = 0, _FIRST_AFTER_S
        while not done.wait(wait_s):
            lead = "" if elapsed_s else "\n"
            elapsed_s, wait_s = elapsed_s + wait_s, _EVERY_S
            line = f"{lead}opprof: {test}: {self._phase} ({elapsed_s} s)\n"
            try:
                os.write(fd, line.encode(errors="replace"))
            except OSError:
                return
