"""Says which kind of memory grew, and which lines hold the most at the peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_opprof.model.units import format_bytes
from pytest_opprof.model.work import MEMORY_KINDS, Work, file_of

_NOTABLE_SHARE = 0.1  # of the growth, or of what the largest line holds
_MOST_LINES = 3


def describe_kinds(work: Work) -> Iterator[str]:
    if sizes := [(kind, size) for kind, size in work.bytes_by_kind.items() if size]:
        yield ", ".join(f"{_words(kind)} {format_bytes(size)}" for kind, size in sizes)


def describe_grown_kinds(old: Work, new: Work) -> Iterator[str]:
    """The one that grew most comes first."""
    if not (old.bytes_by_kind and new.bytes_by_kind):
        return
    before, now = old.bytes_by_kind, new.bytes_by_kind
    growth = Counter({kind: now.get(kind, 0) - before.get(kind, 0) for kind in MEMORY_KINDS})
    for kind, size_bytes in (+growth).most_common():
        if size_bytes >= _NOTABLE_SHARE * (+growth).total():
            was, is_now = (format_bytes(side.get(kind, 0)) for side in (before, now))
            yield f"memory for {_words(kind)} grew at the peak, from {was} to {is_now}"


def describe_lost_checkpoints(old: Work, new: Work) -> Iterator[str]:
    if any(row.path for row in new.ops):  # else this side's are unknown
        kept = set(map(file_of, new.checkpoints))
        for caller in old.checkpoints:
            if file_of(caller) not in kept:
                yield f"activation checkpointing is gone; it was in {caller}"


def describe_holding_lines(work: Work) -> Iterator[str]:
    held: Counter[str] = Counter()
    for row in work.ops:
        if row.innermost.source:
            held[row.innermost.source] += row.peak_bytes
    lines = (+held).most_common(_MOST_LINES)
    for source, size_bytes in lines:
        if size_bytes >= _NOTABLE_SHARE * lines[0][1]:
            yield f"{format_bytes(size_bytes)} at the peak comes from {source}"


def _words(kind: str) -> str:
    return "other tensors" if kind == "other" else kind.replace("_", " ")
