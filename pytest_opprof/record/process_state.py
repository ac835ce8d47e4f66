"""Threads, the allocator and the garbage collector: steady, without taking any cost away."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import platform
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy
import psutil
import torch

from pytest_opprof.record.plan import COMPILE_TAG_VARIABLE

# A full collection takes a tenth of a second, which is too long to spend on every small test.
_WORTH_COLLECTING_BYTES = 32 << 20
# Freed memory stays resident and is used again first, so growth alone would come ever later.
_MOST_TESTS_BETWEEN = 50
_MOST_GARBAGE_BYTES = 256 << 20  # well above what glibc keeps of freed memory


class GarbageCollector:
    """Frees what finished tests have left in reference cycles, such as their fixtures.

    Measuring moves every object to Python's oldest generation, which a process that has imported
    torch almost never collects by itself.
    """

    def __init__(self) -> None:
        self._after_last_bytes = resident_bytes()
        self._tests = 0

    def collect_if_grown(self) -> None:
        self._tests += 1
        grown = resident_bytes() - self._after_last_bytes > _WORTH_COLLECTING_BYTES
        if (grown or self._tests % _MOST_TESTS_BETWEEN == 0) and gc.isenabled():
            gc.collect()
            self._after_last_bytes = resident_bytes()


class GarbageLimit:
    """Python collects by the number of objects, so large tensors in cycles could fill memory."""

    def __init__(self, held_bytes: Callable[[], int]) -> None:
        self._held_bytes = held_bytes
        self._after_last_bytes = held_bytes()

    def collect_if_exceeded(self) -> None:
        if self._held_bytes() - self._after_last_bytes > _MOST_GARBAGE_BYTES and gc.isenabled():
            gc.collect()
            self._after_last_bytes = self._held_bytes()


def resident_bytes() -> int:
    """Without libraries' code, of which a fork maps more and more as it runs."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20
_FROZEN_BY_PYTHON_ITSELF = 2000
_SHIFTING_BLOCKS = 256  # about 16 for each power of two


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
    """For steps that are only counted. Call what it yields between them, or cycles pile up."""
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


def settle_allocator() -> None:
    """Puts glibc's thresholds where a long run's own adapting ends, which it cannot undo either.

    Below that, processes differ in which freed tensors go back to the kernel, and the page faults
    that follow change a step's time severalfold. Above it, every process pays for them.
    """
    if mallopt := _mallopt():
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)


@functools.cache
def _mallopt() -> Callable[[int, int], int] | None:
    settings = " ".join([*os.environ, os.environ.get("GLIBC_TUNABLES", "")])
    tuned_by_user = re.search(r"malloc[._](mmap|trim)_", settings, re.IGNORECASE)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        return None
    return getattr(ctypes.CDLL(None), "mallopt", None)


def move_to_core(core: int | None) -> None:
    """It is not pinned there, since the threads and processes of a step would inherit that."""
    if core is not None and hasattr(os, "sched_setaffinity"):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {core} & allowed or allowed)
        os.sched_setaffinity(0, allowed)


def shift_heap() -> list[object]:
    """Blocks of many sizes to hold on to, so that tensors land elsewhere than in other forks."""
    chance = random.Random()
    sizes_bytes = (round(2 ** chance.uniform(4, 20)) for _ in range(_SHIFTING_BLOCKS))
    # Python's own allocator serves the small ones. The large ones are never touched.
    return [bytes(size) if size < 512 else numpy.empty(size, numpy.uint8) for size in sizes_bytes]


def adopt_variables(variables: Mapping[str, str]) -> None:
    """In a fork of a process that imported torch under nearly the same environment."""
    os.environ.clear()
    os.environ.update(variables)
    if config := sys.modules.get("torch.compiler.config"):
        config.cache_key_tag = variables.get(COMPILE_TAG_VARIABLE, "")  # type: ignore[attr-defined]


def seed_random_numbers(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
