"""Fits the profile to the step's size. torch takes about 3 kB for each event that it hands over."""

from __future__ import annotations

from dataclasses import replace

from pytest_opprof.record.plan import Plan, Unmeasurable

# An operator makes about six events, counting its inner operators and its memory.
_OPERATORS_PER_CYCLE = 90_000
_FEWEST_STEPS_FOR_MEMORY = 2  # a cycle's first step misses the frees of older blocks
LARGE_STEP_OPERATORS = _OPERATORS_PER_CYCLE // _FEWEST_STEPS_FOR_MEMORY
MOST_OPERATORS = 500_000


def fit_to_size(plan: Plan, operators: int) -> tuple[Plan, list[str]]:
    """The plan, and notes on what it now leaves out."""
    if operators > MOST_OPERATORS:
        raise Unmeasurable(
            f"a step calls {operators:,} operators, and a profile of over {MOST_OPERATORS:,} would "
            "take gigabytes. Measure a smaller part, such as one pass of its loop"
        )
    if operators > LARGE_STEP_OPERATORS:
        options = {**plan.profiler, "profile_memory": plan.needs_memory}
        lost = "lines are not" if plan.needs_memory else "neither memory nor lines are"
        note = (
            f"a step calls {operators:,} operators. Past {LARGE_STEP_OPERATORS:,}, one step is "
            f"profiled, and {lost} recorded"
        )
        return replace(plan, active=1, repeat=1, explain=False, profiler=options), [note]
    if operators * Plan.active > _OPERATORS_PER_CYCLE and plan.active > _FEWEST_STEPS_FOR_MEMORY:
        note = f"a step calls {operators:,} operators, so only two steps are profiled"
        return replace(plan, active=_FEWEST_STEPS_FOR_MEMORY), [note]
    return plan, []
