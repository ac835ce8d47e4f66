"""Tools that watch Python code, and so slow it down."""

from __future__ import annotations

import sys
import tracemalloc
from typing import Any


def _is_coverage(tracer: object) -> bool:
    owner = getattr(tracer, "__self__", tracer)
    return type(owner).__module__.partition(".")[0] == "coverage"


class PausedCoverage:
    """Pauses coverage.py's trace function.

    Under `sys.monitoring` it needs no pause: each line reports once and then costs nothing.
    """

    def __enter__(self) -> None:
        tracer = sys.gettrace()
        self._tracer: Any = tracer if _is_coverage(tracer) else None
        if self._tracer is not None:
            sys.settrace(None)

    def __exit__(self, *exc_info: object) -> None:
        if self._tracer is not None:
            sys.settrace(self._tracer)
            # Coverage saw __enter__ start and never end. Seeing this frame end evens its stack.
            sys._getframe().f_trace = self._tracer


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
