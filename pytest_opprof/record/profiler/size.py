"""Fits the profile to the step's size, since torch takes kilobytes for each event."""

from __future__ import annotations

from dataclasses import replace

from pytest_opprof.record.plan import Plan, TooLargeToProfile
from pytest_opprof.trace.model import Kind, Trace

# Measured on torch 2.13: an operator's event, one without shapes, and its two memory events.
_EVENT_BYTES, _BARE_EVENT_BYTES, _MEMORY_BYTES = 6500, 1900, 5000
_MOST_EVENTS_PER_OPERATOR = 5  # as for `x + 1`, which makes a tensor of its number
PROFILE_BYTES = 1.5e9  # with torch itself and the analysis, a process has reached 2.8 GB
_BARE_ALLOWANCE = 1.3  # a little more is better than no figure at all


def fit_to_size(plan: Plan, operators: int, first_call: Trace | None) -> tuple[Plan, list[str]]:
    """The plan, and notes on what it now leaves out. A larger `active` is the user's own choice."""
    events = operators * _events_per_operator(first_call)
    step_bytes = events * _EVENT_BYTES + operators * _MEMORY_BYTES
    size = f"a step calls {operators:,} operators"
    if min(plan.active, Plan.active) * step_bytes <= PROFILE_BYTES:
        return plan, []
    if 2 * step_bytes <= PROFILE_BYTES:  # memory takes two: the first misses older blocks' frees
        return replace(plan, active=2), [f"{size}, so only two steps are profiled"]
    if events * _BARE_EVENT_BYTES > _BARE_ALLOWANCE * PROFILE_BYTES:
        raise TooLargeToProfile(
            f"{size}, and its profile would take over 2 GB. Measure a smaller part, such as one "
            "pass of its loop"
        )
    has_shapes = plan.needs_counts or events * _EVENT_BYTES <= PROFILE_BYTES
    options = {**plan.profiler, "profile_memory": plan.needs_counts, "record_shapes": has_shapes}
    lost = "" if plan.needs_counts else " without its memory" + " or its FLOPs" * (not has_shapes)
    return replace(plan, active=1, repeat=1, profiler=options), [
        f"{size}, so only one step is profiled{lost}"
    ]


def _events_per_operator(first_call: Trace | None) -> float:
    calls = events = busy_until_ns = 0
    operators = (one for one in first_call.events if one.kind is Kind.OP) if first_call else ()
    for event in sorted(operators, key=lambda one: one.start_ns):
        calls, events = calls + (event.start_ns >= busy_until_ns), events + 1
        busy_until_ns = max(busy_until_ns, event.end_ns)
    return min(round(events / calls) if calls else 3, _MOST_EVENTS_PER_OPERATOR)
