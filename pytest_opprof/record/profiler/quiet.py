"""Keeps the profiler's log lines out of the user's output."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_C10_ERROR = 2


@contextmanager
def quiet_profiler_logs() -> Iterator[None]:
    # Kineto reads its level once, at the first profile. A level that the user set stands.
    set_by_user = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # The allocator warns about every older block that a profiled step frees.
    level = ctypes.c_int() if "TORCH_CPP_LOG_LEVEL" in os.environ else _c10_log_level()
    before, level.value = level.value, max(level.value, _C10_ERROR)
    try:
        yield
    finally:
        level.value = before
        if not set_by_user:
            os.environ.pop("KINETO_LOG_LEVEL", None)


@functools.cache
def _c10_log_level() -> ctypes.c_int:
    """torch's C++ log level, which has no setter in Python; a dummy where it is not found."""
    for library in Path(torch.__file__).parent.glob("lib/libc10.*"):
        try:
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
        except (OSError, ValueError):
            continue
    return ctypes.c_int()
