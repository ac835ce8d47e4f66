"""Cleans up after a parent that is killed and cannot.

A process of its own, run by path with the standard library alone. It reads "+PID" and "-PID"
lines. At an empty line, or when the pipe closes, as it does however the parent ends, it kills the
process groups still listed and removes the folder named on its command line.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time


def kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def main(folder: str) -> None:
    pids: set[int] = set()
    while line := sys.stdin.readline().strip():
        (pids.add if line.startswith("+") else pids.discard)(int(line[1:]))
    for pid in pids:
        kill_group(pid)
    for _ in range(20):  # a dying process may still be writing there
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
