"""Did the counted work grow? Where steps differ, their means are compared."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from statistics import fmean, stdev
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.count.series import find_period
from pytest_opprof.judge.estimators import reach
from pytest_opprof.judge.evidence import Check, Rules
from pytest_opprof.model.metrics import COUNTS, METRICS
from pytest_opprof.model.units import format_change, format_metric
from pytest_opprof.model.work import Count, Rounding, Work

_TAIL = 1e-5  # for each count of each test, so that a thousand random tests stay quiet
_FEWEST_STEPS = 10  # fewer say too little about their spread


class Means(NamedTuple):
    old: float
    new: float
    doubt: float = 0.0  # how much of the growth may be chance


def compare_means(name: str, old: Work, new: Work) -> Means | None:
    """None where the steps are all alike, or one side's were not watched."""
    before, now = _values(name, old), _values(name, new)
    if not (old.watched_steps and new.watched_steps and (before or now)):
        return None
    old_period, new_period = _period(name, old), _period(name, new)
    if len(new_period) > old.watched_steps:  # the old side may have had it too
        return None
    if old_period and new_period:
        summary = max if name == "peak_bytes" else fmean
        return Means(summary(old_period), summary(new_period))
    # Step by step, which cancels whatever depends on the step's number, such as its item.
    steps = sorted(before.keys() & now.keys() if before and now else before or now)
    if len(steps) < _FEWEST_STEPS:
        return None
    olds = [before.get(step, old.counts[name].median) for step in steps]
    news = [now.get(step, new.counts[name].median) for step in steps]
    error = stdev(b - a for a, b in zip(olds, news, strict=True)) / math.sqrt(len(steps))
    return Means(fmean(olds), fmean(news), reach(error, len(steps) - 1, _TAIL))


def whole_range(name: str, work: Work) -> Count:
    """Over the scheduled steps and the later ones."""
    count, later = work.counts[name], [max(0, one) for one in _values(name, work).values()]
    return Count(min([count.low, *later]), count.median, max([count.high, *later]))


def _values(name: str, work: Work) -> dict[int, int]:
    series = work.series
    return dict(enumerate(series.counts.get(name, ()), series.first_step)) if series else {}


def _period(name: str, work: Work) -> list[int]:
    """One period's values, if they repeat."""
    values = list(_values(name, work).values())
    return values[: find_period(values) or 0] if values else [work.counts[name].median]


_FEW_CALLS = 0.02  # Python's calls vary by less than this with its caches
_WITH_PERCENTAGE = (
    *("flops", "allocated_bytes", "peak_bytes", "total_bytes", "retained_bytes"),
    "compiled_kernels",
)
_ACCEPT_OR_IGNORE = "If that is intended, update the baseline, or give {} the tolerance None"


def compare_work(old: Work, new: Work, rules: Rules) -> list[Check]:
    """A check for each count that grew too much."""
    checks = []
    old, new = _counted_alike(old, new)
    for name, before, now in _comparable(old, new):
        tolerance = _tolerance(name, rules)
        doubt = _rounding_bytes(name, old, new) + _newly_compiled(name, old, new)
        if _too_much(
            name, whole_range(name, old).high, whole_range(name, new).low - doubt, tolerance
        ):
            checks.append(Check("regressed", name, _describe(name, before, now)))
        elif (means := compare_means(name, old, new)) and _too_much(
            name, max(means.old, 0), means.new - means.doubt - doubt, tolerance
        ):
            checks.append(Check("regressed", name, _describe_means(name, means)))
    if _lost_uncounted(old, new) and _same_operators_grew(old, new, rules):
        checks.append(
            Check(
                "regressed", "flops", _describe("flops", old.counts["flops"], new.counts["flops"])
            )
        )
    return sorted(checks, key=lambda check: METRICS[check.metric or ""].rank)


def find_uncompared(old: Work, new: Work, rules: Rules, *, time_compared: bool) -> list[Check]:
    """A check for gated counts that cannot be held to the old ones."""
    gated = [name for name in _expected_counts(new) if _tolerance(name, rules) is not None]
    if lost := [name for name in gated if name in old.counts and name not in new.counts]:
        words = ", ".join(METRICS[name].words for name in lost)
        reason = f"not counted this time: {words}. {_ACCEPT_OR_IGNORE.format(', '.join(lost))}"
        return [Check("not_compared", lost[0], reason)]
    if time_compared or "flops" not in gated or "flops" not in old.counts:
        return []
    # Without time, nothing else would show work that has moved to or from an uncounted operator.
    before, now = (work.counts["flops"] for work in _counted_alike(old, new))
    gone, added = _lost_uncounted(old, new), _lost_uncounted(new, old)
    if gone and _grew("flops", before, now, _tolerance("flops", rules)):
        doubt = f"which may or may not be the work of the uncounted {gone}, now gone"
    elif added and _grew("flops", now, before, _tolerance("flops", rules)):
        doubt = f"but the newly called {added} has no formula, and may do more"
    else:
        return []
    reason = f"{_describe('flops', before, now)}, {doubt}. {_ACCEPT_OR_IGNORE.format('flops')}"
    return [Check("not_compared", "flops", reason)]


def _expected_counts(work: Work) -> tuple[str, ...]:
    """Any other goes away with its compiler backend or process group, and then nothing is lost."""
    memory = "allocated_bytes", "peak_bytes", "total_bytes", "retained_bytes", "host_retained_bytes"
    return "flops", *memory, *(("graph_breaks", "graph_nodes") if work.ran_compiled else ())


def _tolerance(name: str, rules: Rules) -> float | None:
    return rules.tolerances.get(name, METRICS[name].tolerance)


def _lost_uncounted(old: Work, new: Work) -> str:
    return ", ".join(sorted(set(old.uncounted) - set(new.uncounted)))


def _same_operators_grew(old: Work, new: Work, rules: Rules) -> bool:
    """Those that are called no more often than before have not taken over another's work."""
    if "flops" not in old.counts or "flops" not in new.counts:
        return False

    def by_name(work: Work, field: str) -> Counter[str]:
        totals: Counter[str] = Counter()
        for row in work.ops:
            totals[row.name] += getattr(row, field)
        return totals

    more_often = by_name(new, "calls") - by_name(old, "calls")
    kept_flops = sum(n for name, n in by_name(new, "flops").items() if name not in more_often)
    now = min(kept_flops, new.counts["flops"].low)
    return _too_much("flops", whole_range("flops", old).high, now, _tolerance("flops", rules))


def has_shrunk(old: Work, new: Work) -> bool:
    return any(
        _grew(name, now, before, METRICS["flops"].tolerance)
        for name, before, now in _comparable(*_counted_alike(old, new))
        if name in ("flops", "kernel_count")
    )


def find_mismatch(stored: Work, counted: Work) -> str | None:
    """How the work of what should be the baseline's own code differs from the stored work."""
    stored, counted = _counted_alike(stored, counted)
    for name, *_ in _comparable(stored, counted):
        before, now = whole_range(name, stored), whole_range(name, counted)
        tolerance = METRICS[name].tolerance or 0.0
        differs = _grew(name, before, now, tolerance) or _grew(name, now, before, tolerance)
        # Those depend on how many steps ran, on earlier tests, and on the blocks that were cached.
        if (
            differs
            and name not in ("recompiles", "python_calls", "guards")
            and not any(counted.rounding.get(name.replace("total", "peak"), ()))
        ):
            return _describe(name, before, now)
    return None


def _rounding_bytes(name: str, old: Work, new: Work) -> int:
    """How much growth may be the allocator's doing. More blocks than before are not."""
    name = "peak_bytes" if name == "total_bytes" else name
    now = new.rounding.get(name, Rounding(0, 0))
    return now.most_bytes if now.large_blocks <= old.rounding.get(name, now).large_blocks else 0


def _newly_compiled(name: str, old: Work, new: Work) -> int:
    """How much growth may come from operators that Inductor has taken over from eager code."""
    if name not in ("compiled_kernels", "graph_nodes") or "compiled_kernels" not in old.counts:
        return 0
    before, now = (sum(row.calls for row in work.ops if not row.compiled) for work in (old, new))
    # An operator's node may bring two more, for its weight and its bias.
    return max(0, round(before - now)) * (3 if name == "graph_nodes" else 1)


def _grew(name: str, before: Count, now: Count, tolerance: float | None) -> bool:
    return _too_much(name, before.high, now.low, tolerance)  # ranges that overlap have not grown


def _too_much(name: str, before: float, now: float, tolerance: float | None) -> bool:
    least = METRICS[name].least_growth
    return tolerance is not None and now - before > max(tolerance * before, least)


def describe_work(old: Work, new: Work, *, but: Collection[str | None] = ()) -> list[str]:
    """A note on each count that differs, other than those that the verdict already gives."""
    pairs = _comparable(*_counted_alike(old, new))
    changes = [
        _describe(name, before, now)
        for name, before, now in pairs
        if show_count(name, before) != show_count(name, now) and name not in (*but, "kernel_count")
        if name != "python_calls" or abs(now.median - before.median) > _FEW_CALLS * before.median
    ]
    same_flops = any(name == "flops" and before == now for name, before, now in pairs)
    notes = (
        [*changes, "FLOPs unchanged"] if same_flops and (changes or {*but} & {*COUNTS}) else changes
    )
    if gone := _lost_uncounted(old, new):
        notes.append(f"FLOPs may now include the work of the uncounted {gone}, which is gone")
    elif added := _lost_uncounted(new, old):
        notes.append(f"FLOPs leave out the newly called {added}")
    if lost := [
        METRICS[name].words
        for name in COUNTS
        if name in old.counts and name not in (*new.counts, *_expected_counts(new))
    ]:
        notes.append(f"not counted this time, so not compared: {', '.join(lost)}")
    return notes


def hardware_could_explain(stored: Work, here: Work) -> bool:
    """Hardware picks other operators and scratch memory, but gives the same calls no more FLOPs."""
    grown = (check.metric for check in compare_work(stored, here, Rules()))
    return _calls(stored) != _calls(here) or "flops" not in grown


def _calls(work: Work) -> Counter[tuple[str, str]]:
    found: Counter[tuple[str, str]] = Counter()
    for row in work.ops:
        found[row.name, row.dtype] += round(100 * row.calls)
    return found


def same_work(old: Work, new: Work) -> bool:
    def counts(work: Work) -> dict[str, Count | None]:
        # Python's calls change with its version and its caches, which is no reason for a new file.
        return {
            name: None if name == "python_calls" else count for name, count in work.counts.items()
        }

    return (counts(old), old.uncounted, _calls(old)) == (counts(new), new.uncounted, _calls(new))


def show_count(name: str, count: Count) -> str:
    low, high = format_metric(name, count.low), format_metric(name, count.high)
    return low if low == high else f"{low} to {high}"


def _counted_alike(old: Work, new: Work) -> tuple[Work, Work]:
    """Later steps and other threads count only if both sides know them."""
    knows_threads = old.in_threads is not None and new.in_threads is not None
    threads_differ = not knows_threads and (old.in_threads or new.in_threads)
    if threads_differ or not (old.watched_steps and new.watched_steps):
        old, new = _as_scheduled(old), _as_scheduled(new)
    return (old, new) if knows_threads else (_own_thread(old), _own_thread(new))


def _as_scheduled(work: Work) -> Work:
    scheduled = work.series.scheduled if work.series else {}
    return replace(work, counts=work.counts | scheduled, series=None, watched_steps=0)


def _own_thread(work: Work) -> Work:
    if not work.in_threads:
        return work
    counts = {
        name: Count(*(value - work.in_threads.get(name, 0) for value in count))
        for name, count in work.counts.items()
    }
    return replace(work, counts=counts)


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
        # Work without a formula that went away may have become work that has one.
        and (name != "flops" or set(old.uncounted) <= set(new.uncounted))
        # Another test had compiled for the baseline, and may have done its recompiles too.
        and (name != "recompiles" or new.precompiled or not old.precompiled)
    ]


def _describe(name: str, before: Count, now: Count) -> str:
    text = f"{METRICS[name].words} {show_count(name, before)} -> {show_count(name, now)}"
    exact = before.low == before.high and now.low == now.high
    if name in _WITH_PERCENTAGE and exact and before.median and now.median:
        text += f" ({format_change(now.median / before.median - 1)})"
    return text


def _describe_means(name: str, means: Means) -> str:
    old, new = (format_metric(name, round(value, 2)) for value in means[:2])
    change = f" ({format_change(means.new / means.old - 1)})" if means.old > 0 else ""
    which = "highest" if name == "peak_bytes" and not means.doubt else "mean"
    return f"{METRICS[name].words}, the {which} over many steps: {old} -> {new}{change}"
