"""Did the counted work grow?"""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Check, Rules
from pytest_opprof.model.metrics import COUNTS, METRICS
from pytest_opprof.model.units import format_change, format_metric
from pytest_opprof.model.work import Count, Work


def compare_work(old: Work, new: Work, rules: Rules) -> list[Check]:
    """A check for each count that grew too much."""
    return [
        Check("regressed", name, _describe(name, before, now))
        for name, before, now in _comparable(old, new)
        if _grew(name, before, now, rules.tolerances.get(name, METRICS[name].tolerance))
    ]


def find_mismatch(stored: Work, counted: Work) -> str | None:
    """How the work of what should be the baseline's own code differs from the stored work."""
    for name, before, now in _comparable(stored, counted):
        tolerance = METRICS[name].tolerance or 0.0
        differs = _grew(name, before, now, tolerance) or _grew(name, now, before, tolerance)
        if differs and name != "recompiles":  # those depend on how many steps ran
            return _describe(name, before, now)
    return None


def _grew(name: str, before: Count, now: Count, tolerance: float | None) -> bool:
    growth = now.low - before.high  # ranges that overlap have not grown
    least = METRICS[name].least_growth
    return tolerance is not None and growth > max(tolerance * before.high, least)


def describe_work(old: Work, new: Work, *, but: str | None) -> list[str]:
    """Notes on every count that differs, other than the one that the verdict already gives."""
    pairs = _comparable(old, new)
    changes = [
        _describe(name, before, now)
        for name, before, now in pairs
        if (before.low, before.high) != (now.low, now.high) and name not in (but, "kernel_count")
    ]
    if changes and any(name == "flops" and before == now for name, before, now in pairs):
        changes.append("FLOPs unchanged")
    notes = ["; ".join(changes)] if changes else []
    if differing := set(old.uncounted) ^ set(new.uncounted):
        names = ", ".join(sorted(differing))
        notes.append(f"FLOPs not compared: only one side has the uncounted {names}")
    if lost := [
        METRICS[name].words for name in COUNTS if name in old.counts and name not in new.counts
    ]:
        notes.append(f"not counted this time, so not compared: {', '.join(lost)}")
    return notes


def same_work(old: Work, new: Work) -> bool:
    def calls(work: Work) -> Counter[tuple[str, str]]:
        found: Counter[tuple[str, str]] = Counter()
        for row in work.ops:
            found[row.name, row.dtype] += round(100 * row.calls)
        return found

    return (old.counts, old.uncounted, calls(old)) == (new.counts, new.uncounted, calls(new))


def show_count(name: str, count: Count) -> str:
    low, high = format_metric(name, count.low), format_metric(name, count.high)
    return low if low == high else f"{low} to {high}"


def _comparable(old: Work, new: Work) -> list[tuple[str, Count, Count]]:
    # The number of steps varies, so a recompile counts only at a step that both sides reached.
    early = sum(step <= old.steps for step in new.compiled_at)
    if "recompiles" in new.counts and early < len(new.compiled_at):
        new = replace(new, counts={**new.counts, "recompiles": Count(early, early, early)})
    return [
        (name, old.counts[name], new.counts[name])
        for name in COUNTS
        if name in old.counts
        and name in new.counts
        and (name != "flops" or old.uncounted == new.uncounted)
        # Another test had compiled for the baseline, and may have done its recompiles too.
        and (name != "recompiles" or new.precompiled or not old.precompiled)
    ]


def _describe(name: str, before: Count, now: Count) -> str:
    text = f"{METRICS[name].words} {show_count(name, before)} -> {show_count(name, now)}"
    exact = before.low == before.high and now.low == now.high
    if METRICS[name].traded_for_time and exact and before.median and now.median:
        text += f" ({format_change(now.median / before.median - 1)})"
    return text
