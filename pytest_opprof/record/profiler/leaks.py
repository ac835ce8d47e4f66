"""Tells a leak from a buffer that is still filling, which takes more steps than the schedule's."""

from __future__ import annotations

from pytest_opprof.record.plan import Plan
from pytest_opprof.trace.model import Kind, Trace

_SUSPICIOUS_BYTES = 32 << 10
_FEWEST_STEPS, _MOST_STEPS = 6, 24
_MOST_EVENTS = 100_000


def leak_check_plan(cycle: Trace) -> Plan | None:
    """A longer profile, if memory grew in this one. Its length must not depend on the clock."""
    ends_ns = sorted(event.end_ns for event in cycle.events if event.kind is Kind.STEP)
    since_ns = ends_ns[-2] if len(ends_ns) > 1 else 0
    if sum(one.size_bytes for one in cycle.allocations if one.at_ns > since_ns) < _SUSPICIOUS_BYTES:
        return None
    affordable = _MOST_EVENTS * len(ends_ns) // len(cycle.events)
    steps = max(_FEWEST_STEPS, min(_MOST_STEPS, affordable))
    return Plan(warmup=0, active=steps, profiler={"record_shapes": False})
