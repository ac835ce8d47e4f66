"""Where a change in operators was made: in the function that calls them, or in its caller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from msgspec import Struct

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.model.units import format_bytes, format_flops, format_us, plural
from pytest_opprof.model.work import Frame, Row, Work, file_of

CallPath = tuple[Frame, ...]  # outermost first


class Edit(Struct):
    """A function that ran, and whose source differs from the old side's."""

    function: str
    source: str  # of its first changed line
    diff: str


def frames(row: Row) -> CallPath:
    """A Python function's row ends its own path."""
    return (*row.path, Frame(row.name, row.source)) if row.python_calls else row.path


def functions_in(path: CallPath) -> list[str]:
    return [frame.function for frame in path]


def name_frame(frame: Frame | Edit) -> str:
    """A baseline of work alone keeps no lines in its paths."""
    return f"{frame.function} at {frame.source}" if frame.source else frame.function


def narrowest(growths: Iterable[tuple[CallPath, float]]) -> CallPath:
    """The way to the innermost function that holds most of the growth, with what it calls.

    A loop spreads its cost over many operators and helpers, so no single row shows it.
    """
    grown = [(path, growth) for path, growth in growths if path and growth > 0]
    by_function: dict[str, float] = defaultdict(float)
    by_line: dict[Frame, float] = defaultdict(float)
    for path, growth in grown:
        for function in set(functions_in(path)):
            by_function[function] += growth
        for frame in set(path):
            by_line[frame] += growth
    half = sum(growth for _, growth in grown) / 2
    ways = [
        (path[:depth], growth)
        for path, growth in grown
        for depth, frame in enumerate(path, 1)
        if by_function[frame.function] > half
    ]
    if not ways:  # they have no function in common
        return max(grown, key=lambda entry: entry[1], default=((), 0))[0]
    inner = min((way for way, _ in ways), key=lambda w: (by_function[w[-1].function], -len(w)))
    inside = (entry for entry in ways if entry[0][-1].function == inner[-1].function)
    return max(inside, key=lambda entry: (by_line[entry[0][-1]], entry[1]))[0]


def growth_of(culprit: Culprit, field: str) -> float:
    """A time is believed where the work changed too, or else where it is past the noise."""
    if field == "time_us" and not culprit.work_changed:
        return culprit.clear_delta_us
    return culprit.delta(field)


def describe_places(
    culprits: Sequence[Culprit], field: str, old: Work, edits: Sequence[Edit]
) -> list[str]:
    """Where the operators' `field` grew, and who called for that; the likelier cause first."""
    way = narrowest((culprit.row.path, growth_of(culprit, field)) for culprit in culprits)
    if not way:
        return []
    function = way[-1].function
    inside = [culprit for culprit in culprits if function in functions_in(culprit.row.path)]
    top = max(inside, key=lambda culprit: growth_of(culprit, field))
    place = f"{name_frame(way[-1])} {_describe_growth(inside, field)}"
    is_edited = any(edit.function == function for edit in edits)
    if is_edited or len(way) == 1:
        return [place]
    if not _is_asked_for_more(top, function):
        # A function that is new to the step was brought in by one that both sides run.
        known = known_functions(old)
        last_known = [frame for frame in way if frame.function in known][-1:]
        callers = (frame for frame in last_known if frame.function != function)
        return [place, *(f"it is reached from {name_frame(frame)}" for frame in callers)]
    changed = _changed_caller(way, top, culprits, old, edits)
    caller = changed or way[-2]
    verb = "calls" if caller == way[-2] else "leads to"
    # Where the user's code calls a package just as it did, the package has changed.
    enters_package = top.row.library and caller.source == top.row.source
    if enters_package and not changed and not top.changed("shape"):
        return [place, f"{function} is called by {name_frame(caller)}"]
    return [f"{name_frame(caller)} {verb} {function}, which now has more to do", place]


def _describe_growth(culprits: Sequence[Culprit], field: str) -> str:
    # Net of what the function no longer does, unless that cancels it.
    growths = [growth_of(culprit, field) for culprit in culprits]
    growth = sum(growths) if sum(growths) > 0 else sum(max(0, part) for part in growths)
    calls = round(growth if field == "calls" else sum(pair.delta("calls") for pair in culprits))
    more_calls = f"makes {plural(calls, 'more operator call')}"
    if field == "time_us":
        if calls > 0:
            return f"{more_calls}, adding {format_us(growth)}"
        return f"spends {format_us(growth)} more in operators"
    return {
        "flops": f"computes {format_flops(growth)} more",
        "allocated_bytes": f"allocates {format_bytes(growth)} more",
        "peak_bytes": f"adds {format_bytes(growth)} to the peak",
        "kept_bytes": f"allocates {format_bytes(growth)} that is kept",
        "syncs": f"makes {plural(round(growth, 2), 'more sync')}",
    }.get(field, more_calls)


def _is_asked_for_more(culprit: Culprit, function: str) -> bool:
    """The function had this operator before, so what differs may be what it is given."""
    sides = (row and functions_in(row.path)[-1:] for row in (culprit.old, culprit.new))
    differs = culprit.work_changed or culprit.changed("shape")
    return differs and all(innermost == [function] for innermost in sides)


def _changed_caller(
    way: CallPath, top: Culprit, culprits: Sequence[Culprit], old: Work, edits: Sequence[Edit]
) -> Frame | None:
    """The nearest that was edited or has new operators, or else where the two sides' ways part."""
    changed = {edit.function for edit in edits}
    changed |= {pair.row.path[-1].function for pair in culprits if pair.row.path and not pair.old}
    if caller := next((frame for frame in reversed(way[:-1]) if frame.function in changed), None):
        return caller
    steps = zip(functions_in(way), functions_in(top.old.path if top.old else ()), strict=False)
    shared = len(list(takewhile(lambda names: names[0] == names[1], steps)))
    if not 0 < shared < len(way):
        return None
    # A row has only its costliest way, so another that the old side also took is no change.
    is_new_way = shared == len(way) - 1 or way[shared].function not in known_functions(old)
    return way[shared - 1] if is_new_way else None


def known_functions(work: Work) -> set[str]:
    """Those that certainly ran. A quick one that calls no operator may be missing."""
    return {frame.function for row in (*work.ops, *work.functions) for frame in frames(row)}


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
