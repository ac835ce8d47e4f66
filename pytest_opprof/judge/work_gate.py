"""Did the counted work grow?"""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Check, Rules
from pytest_opprof.model.units import format_change, format_metric
from pytest_opprof.model.work import COUNTS, Count, Work

_KIB = 1024
# A count fails when it grows by more than both a fraction and an amount. None never fails.
_LIMITS: dict[str, tuple[float | None, int]] = {
    "flops": (0.02, 0),
    "allocated_bytes": (0.10, 64 * _KIB - 1),
    "peak_bytes": (0.10, 64 * _KIB - 1),
    "retained_bytes": (0.0, 64 * _KIB - 1),
    "kernel_count": (None, 0),
    "syncs": (0.0, 0),
    "graph_breaks": (0.0, 0),
    "recompiles": (0.0, 0),
}
WORDS = {
    "flops": "FLOPs",
    "allocated_bytes": "allocated",
    "peak_bytes": "peak memory",
    "retained_bytes": "retained per step",
    "kernel_count": "kernels",
    "syncs": "syncs",
    "graph_breaks": "graph breaks",
    "recompiles": "recompiles",
}
#: Growth in these is a fair price for a faster step.
TRADED_FOR_TIME = ("flops", "allocated_bytes", "peak_bytes", "retained_bytes")


def compare_work(old: Work, new: Work, rules: Rules) -> list[Check]:
    """A check for each count that grew too much."""
    checks = []
    for name, before, now in _comparable(old, new):
        default, least = _LIMITS[name]
        tolerance = rules.tolerances.get(name, default)
        growth = now.low - before.high  # ranges that overlap have not grown
        if tolerance is not None and growth > max(tolerance * before.high, least):
            checks.append(Check("regressed", name, _describe(name, before, now)))
    return checks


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
    if lost := [WORDS[name] for name in COUNTS if name in old.counts and name not in new.counts]:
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
    text = f"{WORDS[name]} {show_count(name, before)} -> {show_count(name, now)}"
    exact = before.low == before.high and now.low == now.high
    if name in TRADED_FOR_TIME and exact and before.median and now.median:
        text += f" ({format_change(now.median / before.median - 1)})"
    return text
