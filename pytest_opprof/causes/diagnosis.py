"""Says in a sentence what kind of change two tables show, ahead of the single operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.causes.culprits import Culprit, find_culprits, pair_rows
from pytest_opprof.causes.fusions import describe_compiled
from pytest_opprof.causes.places import (
    Edit,
    depth_in_edit,
    find_parting,
    rank_edits,
    slowest_function,
    slowest_line,
    with_most_more_calls,
)
from pytest_opprof.count.rows import sort_into, total
from pytest_opprof.model.metrics import row_field
from pytest_opprof.model.units import format_bytes, plural
from pytest_opprof.model.work import Row, Work
from pytest_opprof.traces.labels import CPU_KERNEL

COLLECTIVE_COUNTS = ("collectives", "collective_bytes")


def find_changed_collectives(old: Work, new: Work, metric: str) -> list[Culprit]:
    """Those that added the most to `metric` first."""
    fields = ("calls", "message_bytes")[:: 1 if metric == "collectives" else -1]
    pairs = pair_rows(old.collectives, new.collectives)
    changed = [pair for pair in pairs if any(map(pair.delta, fields))]
    return sorted(changed, key=lambda pair: [-pair.delta(field) for field in fields])


_MOST_NAMES = 3
_LEAST_BYTES = 64 << 10
_TELLING_SHARE = 0.1
_ROUNDING_CALLS = 0.025  # rows hold two decimals
_NO_KIND_EXPLAINS = ("syncs", "graph_breaks", "recompiles", "host_retained_bytes", "python_calls")


class Diagnosis(Struct):
    causes: list[str]
    culprits: list[Culprit]
    edits: list[Edit] = []  # likeliest first


def diagnose(
    old: Work, new: Work, metric: str | None, slower_by_us: float, edits: Sequence[Edit] = ()
) -> Diagnosis:
    """`metric` is what regressed, if anything. `slower_by_us` is 0 unless time did."""
    if metric in COLLECTIVE_COUNTS:
        return Diagnosis([], find_changed_collectives(old, new, metric))
    slower, new = slower_by_us > 0, _as_visible_as(old, new)
    culprits = find_culprits(old.ops, new.ops, slower=slower, metric=metric)
    # Graphs and bare launches run kernels under no operator.
    culprits = culprits or find_culprits(old.kernels, new.kernels, slower=slower, metric=metric)
    if metric is None:
        return Diagnosis([], culprits)
    if row_field(metric) is None:  # by time alone, an operator in edited code is likelier
        culprits.sort(key=lambda one: not (one.work_changed or _in_edit(one.row, edits)))
    pairs = pair_rows(old.ops, new.ops)
    breaks = [text for text in new.break_reasons if _is_new(text, old.break_reasons)]
    causes = [
        *(f"graph break: {text}" for text in breaks),
        *(f"recompiled: {text}" for text in new.recompile_reasons if metric == "recompiles"),
        *describe_compiled(old, new, breaks, metric),
    ]
    if metric not in _NO_KIND_EXPLAINS:
        causes += [*_dtype(pairs if _dtype_matters(pairs, culprits) else []), *_grad_mode(pairs)]
        causes = (
            causes or [*_arguments(culprits), *_shapes(culprits), *_replaced(old.ops, new.ops)][:1]
        )
    causes += _memory(pairs, metric)
    if metric == "host_retained_bytes":
        leaks = [one for one in pair_rows(old.host_leaks, new.host_leaks) if one.new]
        culprits[:0] = sorted(leaks, key=lambda one: -one.delta("kept_bytes"))
        causes += [
            f"what this line allocates is kept: {one.row.code}" for one in culprits[: bool(leaks)]
        ]
    if metric.endswith("retained_bytes") and new.holders:
        causes = ["; ".join([*causes[-1:], f"held by {' and '.join(new.holders)}"])]

    function = with_most_more_calls(old, new) if metric == "python_calls" else None
    if slower and (metric.endswith("_us") or metric == "python_calls"):
        function = function or slowest_function(old, new, slower_by_us, pairs)
    if function:
        culprits = [function, *(one for one in culprits if one.work_changed)]
        causes = [_describe_function(function, slower), *slowest_line(old, new)]
    ranked = rank_edits(edits, culprits[:_MOST_NAMES])
    if place := _place(next(iter(culprits), None), old, ranked):
        causes[:1] = ["; ".join([*causes[:1], place])]
    return Diagnosis(causes, culprits, ranked[:_MOST_NAMES])


def _as_visible_as(old: Work, new: Work) -> Work:
    """An older baseline lists no generated CPU kernels, though they ran."""
    if not old.ran_compiled or "graphs" in old.counts:
        return new
    unlisted = (row for row in new.ops if not row.name.startswith(CPU_KERNEL))
    return replace(new, ops=[replace(row, compiled="") for row in unlisted])


def _in_edit(row: Row, edits: Sequence[Edit]) -> bool:
    return any(depth_in_edit(row, edit) == 0 for edit in edits)


def _place(top: Culprit | None, old: Work, edits: list[Edit]) -> str | None:
    """A few edits are the cause. Among the many of an upgrade, the calls show which one is."""
    if edits and len(edits) <= _MOST_NAMES:
        return _name_edits(edits)
    if top is None:
        return None
    if top.work_changed and not top.row.python_calls and (parting := find_parting(top, old.ops)):
        return parting
    leading = [one for one in edits if depth_in_edit(top.row, one) is not None]
    return _name_edits(leading[:1]) if leading else None


def _name_edits(edits: list[Edit]) -> str:
    return "edited: " + ", ".join(f"{one.function} at {one.source}" for one in edits)


def _describe_function(function: Culprit, slower: bool) -> str:
    row = function.row
    lead = "the time went outside operators, into Python" if slower else "more Python runs"
    caller = f", called by {row.path[-1].function}" if row.path and row.module else ""
    return f"{lead}: {row.name} at {row.source}{caller}"


def _arguments(culprits: list[Culprit]) -> Iterator[str]:
    for culprit in culprits[:_MOST_NAMES]:
        # Further down the list, a new layout is more often a result than a cause.
        changes = [
            one
            for one in culprit.changed_arguments
            if culprit is culprits[0] or "layout" not in one
        ]
        if culprit.row.flops and changes:
            yield f"{culprit.row.name}: {'; '.join(changes[:_MOST_NAMES])}"


def describe_additions(old: Work, new: Work) -> list[str]:
    """One line on the operators that are called more often, for a test that does not fail."""
    new = _as_visible_as(old, new)
    before = {name: total(rows).calls for name, rows in sort_into(old.ops, _name).items()}
    more = {
        name
        for name, rows in sort_into(new.ops, _name).items()
        if total(rows).calls > before.get(name, 0) + _ROUNDING_CALLS
    }
    added = [
        f"{pair.row.name} (+{pair.delta('calls'):g}, {pair.row.innermost.source or 'no line'})"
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
    now_on = [pair for pair in pairs if pair.changed("grad") and pair.row.grad]
    # Autograd shows in what a step keeps, and in more than a stray operator.
    keeps_more = sum(pair.delta("peak_bytes") for pair in pairs) > 0
    if keeps_more and len(now_on) > _TELLING_SHARE * len(pairs):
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
