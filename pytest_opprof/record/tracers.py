"""Tools that watch Python code, and so slow it down."""

from __future__ import annotations

import os
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pytest_opprof.record.stepper import Steps

__tracebackhide__ = True

TIMING_BEGINS = object()


def _is_coverage(tracer: object) -> bool:
    owner = getattr(tracer, "__self__", tracer)
    return type(owner).__module__.partition(".")[0] == "coverage"


def pausing_coverage(steps: Steps[None]) -> Steps[None]:
    """Passes steps on, with coverage.py's trace function off from TIMING_BEGINS to the end.

    Coverage keeps a stack of its own, so it must stop and resume at one depth. However the user's
    loop ends, that holds only in the outermost generator. Under `sys.monitoring` coverage needs
    no pause: each line reports once and then costs nothing.
    """
    tracer: Any = None
    try:
        for item in steps:
            if item is not TIMING_BEGINS:
                yield item
            elif _is_coverage(sys.gettrace()):
                tracer = sys.gettrace()
                sys.settrace(None)
    finally:
        try:
            steps.close()
        finally:
            if tracer is not None:
                sys.settrace(tracer)
                sys._getframe().f_trace = tracer


def find_tracer() -> str | None:
    """What is slowing Python down, other than coverage."""
    if (tracer := sys.gettrace()) is not None and not _is_coverage(tracer):
        return "a debugger or tracer (sys.settrace)"
    if sys.getprofile() is not None:
        return "a Python profiler (sys.setprofile)"
    if tracemalloc.is_tracing():
        return "tracemalloc"
    if monitoring := getattr(sys, "monitoring", None):
        for tool in (monitoring.DEBUGGER_ID, monitoring.PROFILER_ID):
            if name := monitoring.get_tool(tool):
                return f"{name} (sys.monitoring)"
    return None


_to_stop_in_forks: list[Callable[[], object]] = []


def _stop_in_fork() -> None:
    while _to_stop_in_forks:
        _to_stop_in_forks.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_fork)


@contextmanager
def stopping_in_forks(stop: Callable[[], object]) -> Iterator[None]:
    """A DataLoader's workers would inherit our tracing, and run many times slower for nothing."""
    _to_stop_in_forks.append(stop)
    try:
        yield
    finally:
        with suppress(ValueError):  # this is such a fork
            _to_stop_in_forks.remove(stop)
