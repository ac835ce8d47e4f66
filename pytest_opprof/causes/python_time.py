"""The Python function that took the time, where the operators do not account for it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec.structs import replace

from pytest_opprof.causes.culprits import Culprit, pair_rows
from pytest_opprof.causes.places import (
    CallPath,
    frames,
    functions_in,
    known_functions,
    name_frame,
    narrowest,
)
from pytest_opprof.model.units import format_us
from pytest_opprof.model.work import Frame, Row, Work, file_of

_NEXT_TO_NO_US = 0.01  # 0 would stand for an unknown time
TELLING_SHARE = 0.3  # of a slowdown; profilers distort times too much to ask for most of it
_LEAST_MORE_CALLS = 0.02  # of a step's; fewer cannot add up to any tolerance
_TENSOR_HOOKS = (".__torch_function__", ".__torch_dispatch__")


def pair_functions(old: Work, new: Work) -> list[Culprit]:
    """Each side lists only its slowest and busiest, so one that the old lacks need not be new."""
    timed = any(row.time_us for row in old.functions)
    pairs = [pair for pair in pair_rows(old.functions, new.functions) if pair.new]
    for pair in pairs:
        unknown = replace(pair.row, time_us=_NEXT_TO_NO_US * timed, noise_us=0, python_calls=0)
        pair.old = pair.old or unknown
    return pairs if old.functions else []


def with_most_more_calls(old: Work, new: Work) -> Culprit | None:
    """Exact, where times are not."""
    before, now = old.median("python_calls"), new.median("python_calls")
    if before is None or now is None or now <= before:
        return None
    top = max(pair_functions(old, new), key=lambda pair: pair.delta("python_calls"), default=None)
    least = max(TELLING_SHARE * (now - before), _LEAST_MORE_CALLS * before)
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
    spread = _slowest_with_helpers(pairs, old, new)
    if top.clear_delta_us > max(TELLING_SHARE * slower_by_us, 2 * in_operators_us):
        if spread and spread.row.name == top.row.name:  # its helpers' time is its own doing
            return max(top, _capped(spread, slower_by_us), key=lambda pair: pair.clear_delta_us)
        return top
    counted_us = sum(pair.clear_delta_us for pair in operators if pair.work_changed)
    if counted_us >= slower_by_us / 2:
        return None
    if spread and spread.delta("time_us") > max(
        counted_us, TELLING_SHARE * slower_by_us - max(counted_us, 0)
    ):
        return _capped(spread, slower_by_us)
    busier = with_most_more_calls(old, new)
    return busier and _capped(busier, slower_by_us)


def _slowest_with_helpers(pairs: list[Culprit], old: Work, new: Work) -> Culprit | None:
    """For time that is spread over many functions, the one that they all work for."""
    way = narrowest((frames(pair.row), pair.delta("time_us")) for pair in pairs)
    if hook := _new_tensor_hook(way, old):
        way = way[: way.index(hook) + 1]
    if not way:
        return None
    before, now = (_with_helpers(way, side) for side in (old, new))
    # On a slower machine every function takes longer, and none makes more calls.
    least_calls = max(1, _LEAST_MORE_CALLS * (old.median("python_calls") or 0))
    is_timed = any(row.time_us for row in old.functions)
    is_busier = now.python_calls - before.python_calls >= least_calls
    return Culprit(before, now) if is_timed and is_busier else None


def _with_helpers(way: CallPath, work: Work) -> Row:
    name = way[-1].function
    rows = [row for row in work.functions if name in (row.name, *functions_in(row.path))]
    unlisted = Row(name, 0, source=way[-1].source, path=way[:-1])
    return replace(
        next((row for row in rows if row.name == name), unlisted),
        time_us=sum(row.time_us for row in rows) or _NEXT_TO_NO_US,
        noise_us=math.hypot(*(row.noise_us for row in rows)),
        python_calls=sum(row.python_calls for row in rows),
    )


def _new_tensor_hook(path: CallPath, old: Work) -> Frame | None:
    known = known_functions(old)
    hooks = (frame for frame in path if frame.function.endswith(_TENSOR_HOOKS))
    return next((frame for frame in hooks if frame.function not in known), None)


def describe_function(function: Culprit, old: Work, *, slower: bool) -> list[str]:
    """Its place, then why it runs. A helper is often slow because of what its caller asks."""
    row = function.row
    lead = "the time went into Python, in" if slower else "more Python runs in"
    place = f"{lead} {row.name} at {row.source}"
    if hook := _new_tensor_hook((*row.path, Frame(row.name, row.source)), old):
        kind, _, method = hook.function.rpartition(".")
        return [place, f"operators now pass through the {method} of {kind}, a subclass or mode"]
    if not row.path:
        return [place]
    # pair_functions fills in for a function that the old side does not list.
    before = next((listed.calls for listed in old.functions if listed.name == row.name), 0)
    often = ""
    if before and row.calls > before:
        often = f" {row.calls:g} times, up from {before:g},"
    elif before and row.calls == before:
        often = " as often as before,"
    return [place, f"it is called{often} by {name_frame(row.path[-1])}"]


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
            yield f"{format_us(grown_us)} more is spent on {top.row.source}: {top.row.code}"
