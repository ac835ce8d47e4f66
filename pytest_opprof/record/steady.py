"""Process settings that make steps repeatable, each put back afterwards."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MIB = 1 << 20
_FROZEN_BY_PYTHON_ITSELF = 2000


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is not None and count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count is not None and torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def manual_gc() -> Iterator[Callable[[], object]]:
    """Keeps collections out of steps. Call what it yields between them, or cycles pile up."""
    if not gc.isenabled():
        yield lambda: None
        return
    gc.disable()
    # With all older objects frozen, a full collection is quick. Thawing would thaw the user's too.
    may_freeze = gc.get_freeze_count() < _FROZEN_BY_PYTHON_ITSELF
    try:
        if may_freeze:
            gc.freeze()
        yield gc.collect
    finally:
        if may_freeze:
            gc.unfreeze()
        gc.enable()


@contextmanager
def steady_allocator() -> Iterator[None]:
    """Stops glibc from handing freed tensors back to the kernel.

    Left alone it does so in some processes and not in others, and the page faults that follow
    change a step's time severalfold.
    """
    mallopt = _mallopt()
    if mallopt is None:
        yield
        return
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # glibc cannot resume adapting its thresholds, so they go where adapting would end.
        mallopt(_M_MMAP_MAX, 65536)
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)


@functools.cache
def _mallopt() -> Callable[[int, int], int] | None:
    settings = " ".join([*os.environ, os.environ.get("GLIBC_TUNABLES", "")])
    tuned_by_user = re.search(r"malloc[._](mmap|trim)_", settings, re.IGNORECASE)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        return None
    return getattr(ctypes.CDLL(None), "mallopt", None)


@contextmanager
def pinned_to(core: int | None) -> Iterator[None]:
    """Keeps this thread on one core, where the system allows it."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core} & before or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
