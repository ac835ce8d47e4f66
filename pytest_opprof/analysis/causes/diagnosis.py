"""Says in a sentence what kind of change two tables show, ahead of the single operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.analysis.causes.culprits import Culprit, find_culprits, pair_rows
from pytest_opprof.analysis.work.rows import sort_into, total
from pytest_opprof.model.units import format_bytes, format_us, plural
from pytest_opprof.model.work import Row, Work

_MOST_NAMES = 3
_LEAST_BYTES = 64 << 10
_TELLING_SHARE = 0.1
_ROUNDING_CALLS = 0.025  # rows hold two decimals
_NEXT_TO_NO_US = 0.01  # 0 would stand for an unknown time


class Diagnosis(Struct):
    causes: list[str]
    culprits: list[Culprit]


def diagnose(old: Work, new: Work, metric: str | None, slower_by_us: float) -> Diagnosis:
    """`metric` is what regressed, if anything. `slower_by_us` is 0 unless time did."""
    slower = slower_by_us > 0
    culprits = find_culprits(old.ops, new.ops, slower=slower, metric=metric)
    # Graphs and bare launches run kernels under no operator.
    culprits = culprits or find_culprits(old.kernels, new.kernels, slower=slower, metric=metric)
    if metric is None:
        return Diagnosis([], culprits)
    pairs = pair_rows(old.ops, new.ops)
    causes = [
        *(f"graph break: {text}" for text in new.break_reasons if _is_new(text, old.break_reasons)),
        *(f"recompiled: {text}" for text in new.recompile_reasons if metric == "recompiles"),
        *_dtype(pairs if _dtype_matters(pairs, culprits) else []),
        *_grad_mode(pairs),
    ]
    if not causes:
        causes += [*_shapes(culprits), *_replaced(old.ops, new.ops)]
    causes += _memory(pairs, metric)
    if metric == "host_retained_bytes":
        leaks = [one for one in pair_rows(old.host_leaks, new.host_leaks) if one.new]
        culprits[:0] = sorted(leaks, key=lambda one: -one.delta("kept_bytes"))
        causes[:0] = [
            f"what this line allocates is kept: {one.row.code}" for one in culprits[: bool(leaks)]
        ]
    if metric.endswith("_us") and (python := _python(old, new, slower_by_us, pairs)):
        function = f"{python.row.name} at {python.row.source}"
        causes.append(f"the time went outside operators, into Python: {function}")
        # The baseline lists only its slowest functions, so this one need not be new.
        python.old = python.old or replace(python.row, time_us=_NEXT_TO_NO_US)
        causes += _slowest_line(old, new)
        culprits = [python, *(one for one in culprits if one.work_changed)]
    return Diagnosis(causes, culprits)


def describe_additions(old: Work, new: Work) -> list[str]:
    """One line on the operators that are called more often, for a test that does not fail."""
    before = {name: total(rows).calls for name, rows in sort_into(old.ops, _name).items()}
    more = {
        name
        for name, rows in sort_into(new.ops, _name).items()
        if total(rows).calls > before.get(name, 0) + _ROUNDING_CALLS
    }
    added = [
        f"{pair.row.name} (+{pair.delta('calls'):g}{', ' * bool(pair.row.source)}{pair.row.source})"
        for pair in find_culprits(old.ops, new.ops, slower=False)
        if pair.row.name in more and pair.delta("calls") > 0
    ]
    rest = f" and {len(added) - _MOST_NAMES} more" if len(added) > _MOST_NAMES else ""
    return [f"operators added: {', '.join(added[:_MOST_NAMES])}{rest}"] if added else []


def _name(row: Row) -> str:
    return row.name


def _is_new(reason: str, earlier: list[str]) -> bool:
    return reason.rpartition(":")[0] not in (text.rpartition(":")[0] for text in earlier)


def _calls(pairs: Iterable[Culprit]) -> str:
    return plural(round(sum(pair.row.calls for pair in pairs)), "operator call")


def _dtype_matters(pairs: list[Culprit], culprits: list[Culprit]) -> bool:
    """Among other changes, a mask's or an index's dtype is beside the point."""

    def share(field: str) -> float:
        changed = sum(getattr(pair.row, field) for pair in pairs if pair.changed("dtype"))
        return float(changed / (sum(getattr(pair.row, field) for pair in pairs) or 1))

    leads = any(one.changed("dtype") for one in culprits[:1])
    return leads or max(share("flops"), share("allocated_bytes")) >= _TELLING_SHARE


def _dtype(pairs: list[Culprit]) -> Iterator[str]:
    changed = [pair for pair in pairs if pair.changed("dtype")]
    changes = [(p.old.dtype, p.new.dtype) for p in changed if p.old and p.new]
    if named := [change for change in changes if all(change)]:
        (before, after), _ = Counter(named).most_common(1)[0]
        alike = (p for p, change in zip(changed, changes, strict=True) if change == (before, after))
        yield f"dtype changed from {before} to {after} in {_calls(alike)}"


def _grad_mode(pairs: list[Culprit]) -> Iterator[str]:
    if now_on := [pair for pair in pairs if pair.changed("grad") and pair.row.grad]:
        yield f"grad mode is now on in {_calls(now_on)}: is a torch.no_grad() missing?"


def _replaced(old: list[Row], new: list[Row]) -> Iterator[str]:
    def only_in(rows: list[Row], others: list[Row]) -> str:
        names = {row.name for row in others}
        totals = [total(own) for name, own in sort_into(rows, _name).items() if name not in names]
        totals.sort(key=lambda row: (-row.flops, -row.allocated_bytes, -row.time_us))
        more = f" and {len(totals) - _MOST_NAMES} more" if len(totals) > _MOST_NAMES else ""
        return ", ".join(row.name for row in totals[:_MOST_NAMES]) + more

    # What only appeared heads the list of culprits anyway.
    if vanished := only_in(old, new):
        appeared = only_in(new, old)
        yield f"no longer called: {vanished}" + (f"; newly called: {appeared}" if appeared else "")


def _shapes(culprits: list[Culprit]) -> Iterator[str]:
    grown = [
        pair
        for pair in culprits
        if pair.changed("shape")
        and not pair.delta("calls")
        and (pair.delta("flops") > 0 or pair.delta("allocated_bytes") > 0)
    ]
    if grown and grown[0] is culprits[0] and (before := grown[0].old):
        yield (
            f"the same calls on larger shapes, {_calls(grown)} in all: {before.name} "
            f"{before.shape} -> {grown[0].row.shape}"
        )


def _memory(pairs: list[Culprit], metric: str) -> Iterator[str]:
    field, words = {
        "peak_bytes": ("peak_bytes", "more is live at the peak"),
        "retained_bytes": ("kept_bytes", "retained after each step"),
    }.get(metric, ("", ""))
    growth: Counter[str] = Counter()
    for pair in pairs if field else ():
        growth[pair.row.name] += int(pair.delta(field))
    if most := [(name, size) for name, size in growth.most_common(3) if size >= _LEAST_BYTES // 4]:
        yield f"{words}: " + ", ".join(f"{format_bytes(size)} from {name}" for name, size in most)


def _python(old: Work, new: Work, slower_by_us: float, operators: list[Culprit]) -> Culprit | None:
    if not old.functions or not new.functions:
        return None
    pairs = pair_rows(old.functions, new.functions)
    # The machine may have been slower for one of the two passes, which all functions share.
    ratios = [p.new.time_us / p.old.time_us for p in pairs if p.old and p.new and p.old.time_us]
    machine = max(1.0, median_low(ratios)) if len(ratios) > 2 else 1.0

    def growth_us(pair: Culprit) -> float:
        return pair.delta("time_us") - (machine - 1) * getattr(pair.old, "time_us", 0)

    top = max(pairs, key=growth_us)
    # Its time includes operators written as `a @ b`. Those of a library have the caller's line.
    inside = (
        pair
        for pair in operators
        if top.row.module
        or not pair.row.source
        or _holder(pair.row, new.functions) == top.row.source
    )
    in_operators_us = sum(pair.delta("time_us") for pair in inside)
    return top if growth_us(top) > max(0.3 * slower_by_us, 2 * in_operators_us) else None


def _holder(operator: Row, functions: list[Row]) -> str:
    """The source of the nearest function above the operator's line."""
    file, _, line = operator.source.rpartition(":")
    starts = (function.source.rpartition(":") for function in functions)
    above = (int(start) for own, _, start in starts if own == file and int(start) <= int(line))
    return f"{file}:{max(above, default=0)}"


def _slowest_line(old: Work, new: Work) -> Iterator[str]:
    if new.lines:
        top = max(pair_rows(old.lines, new.lines), key=lambda pair: pair.delta("time_us"))
        if (grown_us := top.delta("time_us")) > 0:
            yield f"+{format_us(grown_us)} on {top.row.source}: {top.row.code}"
