"""Activation checkpointing ends its second forward pass by raising an error inside an operator.

That operator is in the profile with all its shapes, although it has usually computed nothing.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from unittest import mock

from torch.utils import checkpoint

from pytest_opprof.record.torch_private.dispatch import leave_mark
from pytest_opprof.traces.events import Event, Kind, Trace

_MARK = "opprof::recomputing ends"


@contextmanager
def marking_early_stops() -> Iterator[None]:
    error = checkpoint._StopRecomputationError
    with mock.patch.object(error, "__init__", _mark_the_stop):
        yield


def _mark_the_stop(error: Exception) -> None:
    leave_mark(_MARK)


def discount_stopped_operators(trace: Trace) -> None:
    """One that was stopped as it saved its results has allocated them, and still counts."""
    if not any(event.name == _MARK for event in trace.events):
        return
    made_ns = sorted(block.at_ns for block in trace.allocations if block.size_bytes > 0)
    running: list[Event] = []
    for event in sorted(trace.events, key=lambda e: (e.lane, e.start_ns, -e.dur_ns)):
        while running and (running[-1].lane != event.lane or running[-1].end_ns <= event.start_ns):
            running.pop()
        if event.name != _MARK:
            running += [event] if event.kind is Kind.OP else []
            continue
        for depth, operator in enumerate(reversed(running)):
            if not operator.name.startswith("aten::"):
                break
            made = bisect_left(made_ns, event.start_ns) - bisect_left(made_ns, operator.start_ns)
            if depth or not made:
                operator.kind = Kind.OTHER
    trace.events = [event for event in trace.events if event.name != _MARK]


def is_checkpoint(code: CodeType) -> bool:
    return code.co_name == "checkpoint" and code.co_filename == checkpoint.__file__
