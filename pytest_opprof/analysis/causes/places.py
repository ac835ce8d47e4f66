"""Where the change was made, which is often a caller of the operator that shows it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

from pytest_opprof.analysis.causes.culprits import Culprit
from pytest_opprof.model.work import Frame, Row, file_of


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
