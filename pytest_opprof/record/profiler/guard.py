"""Watches for profilers that are not ours.

torch allows one at a time and does not check: a second one silently cancels the first, and the
process then crashes. Its own flags miss a profiler that is warming up, so we wrap the three
private functions through which every profiler starts and stops.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.autograd.profiler as autograd_profiler

from pytest_opprof.record.profiler.original import own_activities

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
