"""torch's own profiler: reached past any replacement, kept quiet, and guarded against a second.

torch_npu's `transfer_to_npu` replaces the profiler, its schedule, and two of its activities.

torch allows one profiler at a time and does not check: a second one silently cancels the first, and
the process then crashes. Its own flags miss a profiler that is warming up, so we wrap the three
private functions through which every profiler starts and stops.
"""

from __future__ import annotations

import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.autograd.profiler as autograd_profiler
from torch.profiler import ProfilerActivity
from torch.profiler.profiler import profile, schedule

__all__ = ["ACTIVITIES", "own_activities", "profile", "schedule"]

ACTIVITIES: dict[str, ProfilerActivity] = dict(ProfilerActivity.__members__)


@contextmanager
def own_activities() -> Iterator[None]:
    """The profiler looks its members up by name whenever it starts."""
    now = {name: getattr(ProfilerActivity, name) for name in ACTIVITIES}
    replaced = {name: one for name, one in now.items() if not isinstance(one, ProfilerActivity)}
    for name in replaced:
        setattr(ProfilerActivity, name, ACTIVITIES[name])
    try:
        yield
    finally:
        for name, one in replaced.items():
            setattr(ProfilerActivity, name, one)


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


_STARTS = ("_prepare_profiler", "_enable_profiler")
_STOPS = ("_disable_profiler",)


class ProfilerGuard:
    def __init__(self) -> None:
        self.starts = 0
        #: How many profiles this process has prepared, ours included.
        self.profiles = 0
        #: Called just before another profiler starts, so that ours can stop first.
        self.give_way: Callable[[], None] | None = None
        self.primed = False
        self._running = False
        self._ours = False
        self._originals = {name: getattr(autograd_profiler, name) for name in _STARTS + _STOPS}
        for name, original in self._originals.items():
            setattr(autograd_profiler, name, self._watch(original, name))

    def close(self) -> None:
        for name, original in self._originals.items():
            setattr(autograd_profiler, name, original)

    @property
    def running(self) -> bool:
        return self._running or self.collecting

    @property
    def collecting(self) -> bool:
        """Whether any profiler, ours included, is past its warm-up."""
        return bool(torch._C._autograd._profiler_enabled())

    @contextmanager
    def ours(self) -> Iterator[None]:
        """Around each of our calls to a profiler."""
        before, self._ours = self._ours, True
        try:
            with own_activities(), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            self._ours = before

    def _watch(self, original: Callable[..., Any], name: str) -> Callable[..., Any]:
        starts = name in _STARTS

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.profiles += name == _STARTS[0]
            if self._ours:
                return original(*args, **kwargs)
            if starts:
                self.starts += 1
                if self.give_way is not None:
                    self.give_way()
            result = original(*args, **kwargs)
            self._running = starts
            return result

        return watched
