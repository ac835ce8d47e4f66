"""What the commands share: printing, and exit statuses."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TypeAlias

FINE, REGRESSED, BAD_INPUT = 0, 1, 2

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def write(output: str | bytes) -> None:
    if isinstance(output, str):
        output = output.encode(sys.stdout.encoding or "utf-8", errors="backslashreplace")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; the exit status still holds
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def refuse(message: str) -> int:
    print(f"opprof: {message}", file=sys.stderr)
    return BAD_INPUT
