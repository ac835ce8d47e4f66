"""Where the change was made: an operator's caller, or the Python function that took the time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.causes.culprits import Culprit, pair_rows
from pytest_opprof.model.units import format_us
from pytest_opprof.model.work import Frame, Row, Work, file_of


class Edit(Struct):
    """A function that ran, and whose source differs from the old side's."""

    function: str
    source: str  # of its first changed line
    diff: str


def frames(row: Row) -> tuple[Frame, ...]:
    """A Python function's row ends its own path."""
    return (*row.path, Frame(row.name, row.source)) if row.python_calls else row.path


def find_parting(culprit: Culprit, old: Sequence[Row]) -> str | None:
    """The last function that the old and the new way to an operator have in common."""
    if culprit.new is None or not any(row.path for row in old):
        return None
    same_calls = not culprit.delta("calls") and not culprit.changed_arguments
    if same_calls:  # several ways may lead to it, and only the costliest is known
        return None
    path = culprit.new.path
    # Its counterpart's path, or for a new operator, whichever old one goes furthest with it.
    olds = [culprit.old] if culprit.old else old
    shared = max(_shared_frames(path, row.path) for row in olds)
    if culprit.old and shared == len(path) == len(culprit.old.path):
        return None
    if not shared or (shared == len(path) and not culprit.old):  # its own line says as much
        return None
    last = path[shared - 1]
    callee = f", which now calls {path[shared].function}" if shared < len(path) else ""
    return f"the calls changed in {last.function} at {last.source}{callee}"


def _shared_frames(new: Sequence[Frame], old: Sequence[Frame]) -> int:
    pairs = zip(new, old, strict=False)
    return len(list(takewhile(lambda pair: pair[0].function == pair[1].function, pairs)))


def depth_in_edit(row: Row, edit: Edit) -> int | None:
    """How many calls lie between the edited function and the row, if it leads there."""
    for depth, frame in enumerate(reversed(frames(row))):
        if frame.function == edit.function and file_of(frame.source) in ("", file_of(edit.source)):
            return depth
    return None


def rank_edits(edits: Sequence[Edit], culprits: Sequence[Culprit]) -> list[Edit]:
    """Those on the way to the likeliest culprit first, innermost first; then to the next."""

    def rank(edit: Edit) -> tuple[int, int]:
        places = (
            (number, depth)
            for number, culprit in enumerate(culprits)
            for row in filter(None, (culprit.new, culprit.old))
            if (depth := depth_in_edit(row, edit)) is not None
        )
        return min(places, default=(len(culprits), 0))

    return sorted(edits, key=rank)


_NEXT_TO_NO_US = 0.01  # 0 would stand for an unknown time
_TELLING_SHARE = 0.3  # of the slowdown
_LEAST_MORE_CALLS = 0.02  # of a step's; fewer cannot add up to any tolerance


def pair_functions(old: Work, new: Work) -> list[Culprit]:
    """Each side lists only its slowest and busiest, so one that the old lacks need not be new."""
    timed = any(row.time_us for row in old.functions)
    pairs = [one for one in pair_rows(old.functions, new.functions) if one.new]
    for pair in pairs:
        unknown = replace(pair.row, time_us=_NEXT_TO_NO_US * timed, noise_us=0, python_calls=0)
        pair.old = pair.old or unknown
    return pairs if old.functions else []


def with_most_more_calls(old: Work, new: Work) -> Culprit | None:
    """Exact, where times are not."""
    before, now = old.median("python_calls"), new.median("python_calls")
    if before is None or now is None or now <= before:
        return None
    top = max(pair_functions(old, new), key=lambda one: one.delta("python_calls"), default=None)
    least = max(_TELLING_SHARE * (now - before), _LEAST_MORE_CALLS * before)
    return top if top and top.delta("python_calls") >= least else None


def slowest_function(
    old: Work, new: Work, slower_by_us: float, operators: list[Culprit]
) -> Culprit | None:
    if not (pairs := pair_functions(old, new)):
        return None
    top = _capped(max(pairs, key=lambda pair: pair.clear_delta_us), slower_by_us)
    # Its time includes operators written as `a @ b`.
    inside = (pair for pair in operators if _is_inside(pair.row, top.row))
    in_operators_us = sum(pair.delta("time_us") for pair in inside)
    if top.clear_delta_us > max(_TELLING_SHARE * slower_by_us, 2 * in_operators_us):
        return top
    counted_us = sum(pair.clear_delta_us for pair in operators if pair.work_changed)
    busier = with_most_more_calls(old, new) if counted_us < slower_by_us / 2 else None
    return busier and _capped(busier, slower_by_us)


def _capped(function: Culprit, slower_by_us: float) -> Culprit:
    """cProfile inflates code that makes many calls, and none added more than the whole slowdown."""
    if function.old is None or function.delta("time_us") <= slower_by_us:
        return function
    share = slower_by_us / function.delta("time_us")
    time_us, noise_us = function.old.time_us + slower_by_us, function.row.noise_us * share
    return Culprit(function.old, replace(function.row, time_us=time_us, noise_us=noise_us))


def _is_inside(operator: Row, function: Row) -> bool:
    if not operator.path or file_of(function.source).startswith("torch/"):
        return True  # which is not known
    return operator.path[-1].function == function.name


def slowest_line(old: Work, new: Work) -> Iterator[str]:
    if new.lines:
        top = max(pair_rows(old.lines, new.lines), key=lambda pair: pair.delta("time_us"))
        if (grown_us := top.delta("time_us")) > 0:
            yield f"+{format_us(grown_us)} on {top.row.source}: {top.row.code}"
