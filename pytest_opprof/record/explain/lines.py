"""Times the lines of functions that the test names, with the line_profiler extra."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pytest_opprof.record.explain.code import UserCode
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.trace.sites import PythonTime

__tracebackhide__ = True


def profile_lines(
    stepper: Stepper, functions: Sequence[Callable[..., Any]], code: UserCode
) -> Steps[list[PythonTime]]:
    profile = importlib.import_module("line_profiler").LineProfiler()
    for function in functions:
        profile.add_function(inspect.unwrap(getattr(function, "__func__", function)))
    stepper.prepare()
    tracer = sys.gettrace()
    profile.enable_by_count()
    try:
        yield from stepper.run()
    finally:
        profile.disable_by_count()
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)
    stats = profile.get_stats()
    return [
        PythonTime(
            name, *code.place(filename, line), hits, max(0.1, round(ticks * stats.unit * 1e6, 1))
        )
        for (filename, _, name), lines in stats.timings.items()
        for line, hits, ticks in sorted(lines)
    ]
