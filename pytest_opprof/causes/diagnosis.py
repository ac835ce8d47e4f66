"""Says where two tables differ and what kind of change that is, ahead of the single operators.

Each cause is one fact. The first has the place, and the second says what happened there.
"""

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
    describe_places,
    growth_of,
    name_frame,
    rank_edits,
)
from pytest_opprof.causes.python_time import (
    TELLING_SHARE,
    describe_function,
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


NOT_FOUND = "the cause was not found"
_MOST_NAMES = 3
_LEAST_BYTES = 64 << 10
_NOTABLE_SHARE = 0.1  # of a step; a mask or an index stays below it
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
    pairs = pair_rows(old.ops, new.ops)
    lead = _find_lead(old, new, metric, slower_by_us, edits, culprits, pairs)
    leak, leaking_lines = _leak(old, new, culprits, metric)
    # Unless a count regressed too, changed operators are bystanders to time spent in Python.
    only_python = lead.function is not None and metric.endswith(("_us", "python_calls"))
    compiled = [] if only_python else _compiled(old, new, metric)
    whole_step, details, replaced = [], [], []
    if metric not in _NO_KIND_EXPLAINS and not only_python:
        whole_step = [*_dtype(pairs if _dtype_matters(pairs, culprits) else []), *_grad_mode(pairs)]
        if not (compiled or whole_step):
            details = [*_arguments(lead.operators), *_shapes(lead.operators), *_shapes(culprits)][
                :1
            ]
            replaced = [] if details else list(_replaced(old.ops, new.ops))

    places, listed = [], lead.operators
    has_place = bool(compiled or whole_step or (leak and lead.field != "time_us"))
    if lead.function:
        places = [*describe_function(lead.function, old, slower=slower), *slowest_line(old, new)]
        listed = [lead.function, *(pair for pair in listed if pair.work_changed)]
    elif not has_place and (lead.explains or details):
        places = describe_places(listed, lead.field, old, edits)
    if (count := row_field(metric)) and count != lead.field and not (has_place or leak):
        places += describe_places(culprits, count, old, edits)[:1]
    listed = [*leaking_lines, *listed]

    ranked = rank_edits(edits, listed[:_MOST_NAMES])
    edited = _edited(ranked, listed)
    position = 1 if lead.function or len(edits) > _MOST_NAMES else 0
    places[position:position] = edited
    # Which operators came and went says less than who asked for them.
    kinds = whole_step + details + (replaced[:1] if edited or len(places) == 1 else [])
    causes = [*leak, *compiled, *places[:1], *kinds, *places[1:]]
    causes += [text for text in (*replaced, *_peak(pairs, metric)) if text not in causes]
    if not lead.explains and not (leak or compiled or whole_step or details or edited):
        causes.insert(0, f"{NOT_FOUND}: no operator or function explains much of the time")
    elif not (causes or listed):
        causes = [f"{NOT_FOUND}: no operator shows the change"]
    return Diagnosis(causes, listed, ranked[:_MOST_NAMES])


class _Lead(Struct):
    """What is followed to a place: a Python function if there is one, or else the operators."""

    operators: list[Culprit]
    field: str  # of a row; the operators are ranked by it
    function: Culprit | None = None
    explains: bool = True


def _find_lead(
    old: Work,
    new: Work,
    metric: str,
    slower_by_us: float,
    edits: Sequence[Edit],
    culprits: list[Culprit],
    pairs: list[Culprit],
) -> _Lead:
    """The count that regressed, unless the step is slower for another reason that can be found."""
    count, least_us = row_field(metric), TELLING_SHARE * slower_by_us
    function = with_most_more_calls(old, new) if metric == "python_calls" else None
    by_count = _Lead(culprits, count or "calls", function)
    if count:
        grown = (pair for pair in culprits if pair.delta(count) > 0)
        if function or not slower_by_us or _explained_us(grown) >= least_us:
            return by_count
        culprits = find_culprits(old.ops, new.ops, slower=True)
    # By time alone, an operator in edited code is likelier.
    culprits.sort(key=lambda pair: not (pair.work_changed or _in_edit(pair.row, edits)))
    if not slower_by_us:
        return by_count
    function = slowest_function(old, new, slower_by_us, pairs)
    explains = function is not None or _explained_us(culprits) >= least_us
    return by_count if count and not explains else _Lead(culprits, "time_us", function, explains)


def _explained_us(culprits: Iterable[Culprit]) -> float:
    return sum(growth_of(culprit, "time_us") for culprit in culprits)


def _compiled(old: Work, new: Work, metric: str) -> list[str]:
    breaks = [text for text in new.break_reasons if _is_new(text, old.break_reasons)]
    recompiles = new.recompile_reasons if metric == "recompiles" else []
    return [
        *(f"there is a new graph break: {text}" for text in breaks),
        *(f"a function was recompiled: {text}" for text in recompiles),
        *describe_compiled(old, new, breaks, metric),
    ]


def _leak(
    old: Work, new: Work, culprits: list[Culprit], metric: str
) -> tuple[list[str], list[Culprit]]:
    """What allocates the memory and what holds it; and the lines that leak on Python's heap."""
    causes, lines = [], []
    if metric == "host_retained_bytes":
        lines = [pair for pair in pair_rows(old.host_leaks, new.host_leaks) if pair.new]
        lines.sort(key=lambda pair: -pair.delta("kept_bytes"))
        causes = [
            f"what {pair.row.source} allocates is kept: {pair.row.code}" for pair in lines[:1]
        ]
    elif metric == "retained_bytes":
        causes = [
            f"each step retains {format_bytes(size_bytes)} from {pair.row.name}{_where(pair.row)}"
            for pair in culprits[:1]
            if (size_bytes := pair.delta("kept_bytes")) > 0
        ]
    if metric.endswith("retained_bytes") and new.holders:
        causes.append(f"the memory is held by {' and '.join(new.holders)}")
    return causes, lines


def _where(row: Row) -> str:
    if row.path:
        return f" in {name_frame(row.path[-1])}"
    return f" at {row.source}" if row.source else ""


def _as_visible_as(old: Work, new: Work) -> Work:
    """An older baseline lists no generated CPU kernels, though they ran."""
    if not old.ran_compiled or "graphs" in old.counts:
        return new
    unlisted = (row for row in new.ops if not row.name.startswith(CPU_KERNEL))
    return replace(new, ops=[replace(row, compiled="") for row in unlisted])


def _in_edit(row: Row, edits: Sequence[Edit]) -> bool:
    return any(depth_in_edit(row, edit) == 0 for edit in edits)


def _edited(ranked: list[Edit], culprits: list[Culprit]) -> list[str]:
    """A few edits are the cause. Among the many of an upgrade, the calls show which one is."""
    if len(ranked) > _MOST_NAMES:
        leads = culprits and depth_in_edit(culprits[0].row, ranked[0]) is not None
        ranked = ranked[:1] if leads else []
    return [f"{name_frame(edit)} was edited" for edit in ranked]


def _arguments(culprits: list[Culprit]) -> Iterator[str]:
    for culprit in culprits[:_MOST_NAMES]:
        # Further down the list, a new layout is more often a result than a cause.
        changes = [
            change
            for change in culprit.changed_arguments
            if culprit is culprits[0] or "layout" not in change
        ]
        if culprit.row.flops and changes:
            phrases = (text if "gets " in text else f"has {text}" for text in changes[:_MOST_NAMES])
            yield f"{culprit.row.name} {' and '.join(phrases)}"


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

    leads = any(pair.changed("dtype") for pair in culprits[:1])
    return leads or max(share("flops"), share("allocated_bytes")) >= _NOTABLE_SHARE


def _dtype(pairs: list[Culprit]) -> Iterator[str]:
    changed = [pair for pair in pairs if pair.changed("dtype")]
    changes = [(p.old.dtype, p.new.dtype) for p in changed if p.old and p.new]
    if named := [change for change in changes if all(change)]:
        (before, after), _ = Counter(named).most_common(1)[0]
        alike = [p for p, change in zip(changed, changes, strict=True) if change == (before, after)]
        yield f"the dtype changed from {before} to {after} in {_calls(alike)}{_example(alike)}"


def _grad_mode(pairs: list[Culprit]) -> Iterator[str]:
    now_on = [pair for pair in pairs if pair.changed("grad") and pair.row.grad]
    # Autograd shows in what a step keeps, and in more than a stray operator.
    keeps_more = sum(pair.delta("peak_bytes") for pair in pairs) > 0
    if keeps_more and len(now_on) > _NOTABLE_SHARE * len(pairs):
        yield f"grad mode is now on in {_calls(now_on)}{_example(now_on)}"
        yield "a torch.no_grad() may be missing"


def _example(pairs: list[Culprit]) -> str:
    where = _where(max(pairs, key=lambda pair: (pair.row.flops, pair.row.allocated_bytes)).row)
    return f", as{where}" if where else ""


def _replaced(old: list[Row], new: list[Row]) -> Iterator[str]:
    def only_in(rows: list[Row], others: list[Row]) -> str:
        names = {row.name for row in others}
        totals = [total(own) for name, own in sort_into(rows, _name).items() if name not in names]
        totals.sort(key=lambda row: (-row.flops, -row.allocated_bytes, -row.time_us))
        more = f" and {len(totals) - _MOST_NAMES} more" if len(totals) > _MOST_NAMES else ""
        return ", ".join(row.name for row in totals[:_MOST_NAMES]) + more

    # What only appeared heads the list of culprits anyway.
    if vanished := only_in(old, new):
        yield f"the step no longer calls {vanished}"
        if appeared := only_in(new, old):
            yield f"the step now calls {appeared}"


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
            f"the step makes the same calls on larger shapes: {before.name} "
            f"{before.shape} -> {grown[0].row.shape}"
        )


def _peak(pairs: list[Culprit], metric: str) -> Iterator[str]:
    growth: Counter[str] = Counter()
    for pair in pairs if metric == "peak_bytes" else ():
        growth[pair.row.name] += int(pair.delta("peak_bytes"))
    most = [(name, size) for name, size in growth.most_common(2) if size >= _LEAST_BYTES // 4]
    if sizes := " and ".join(f"{format_bytes(size)} from {name}" for name, size in most):
        yield f"more is live at the peak: {sizes}"
