"""Says what changed in compiled code, and on which line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_opprof.causes.culprits import Culprit, pair_rows
from pytest_opprof.model.units import format_bytes, plural
from pytest_opprof.model.work import Row, Work, file_of

_TELLING_SHARE = 0.5  # of the operators that were added


def describe_compiled(old: Work, new: Work, new_breaks: list[str], metric: str) -> list[str]:
    """`new_breaks` are reasons, each ending in its line."""
    larger = list(_larger_graph(old, new)) if _grew("graph_nodes", old, new) else []
    if metric == "graph_nodes" or not _grew("compiled_kernels", old, new):
        return larger if metric in ("graph_nodes", "compile_us", "flops") else []
    return list(_more_kernels(old, new, new_breaks))


def _grew(count: str, old: Work, new: Work) -> bool:
    before, now = old.median(count), new.median(count)
    return before is not None and now is not None and now > before


def _added_lines(old: Work, new: Work) -> list[tuple[Row, float]]:
    """Lines that call more operators than they did, with how many those were; most first."""
    before: Counter[tuple[str, str]] = Counter()
    for row in old.compiled_lines:
        before[file_of(row.source), row.code] += round(row.calls)
    lines = []
    for row in new.compiled_lines if old.compiled_lines else ():
        key = file_of(row.source), row.code
        lines.append((row, was := min(before[key], round(row.calls))))
        before[key] -= was
    return sorted(
        (line for line in lines if line[0].calls > line[1]), key=lambda e: e[1] - e[0].calls
    )


def _larger_graph(old: Work, new: Work) -> Iterator[str]:
    added = _added_lines(old, new)
    left = _TELLING_SHARE * sum(row.calls - was for row, was in added)
    for row, was in added[:3]:
        calls = plural(row.calls, "operator") + (f", up from {was:g}" if was else "")
        yield f"the graph grew at {row.source}, which is traced into {calls}: {row.code}"
        if (left := left - (row.calls - was)) <= 0:
            break


def _more_kernels(old: Work, new: Work, new_breaks: list[str]) -> Iterator[str]:
    pairs = pair_rows(*([row for row in side.ops if row.compiled] for side in (old, new)))
    gained = [pair for pair in pairs if pair.delta("calls") > 0]
    lost = -sum(min(pair.delta("calls"), 0) for pair in pairs)
    before, now = (side.median("compiled_kernels") or 0 for side in (old, new))
    if lost:  # those that stayed as they were are beside the point
        before, now = round(lost), round(lost) + now - before
    # A new product is more work. Anything else that is called on its own splits a kernel.
    more_work = any(pair.delta("flops") > 0 for pair in gained)
    lead = "more kernels run" if more_work else "a fusion broke"
    place, why = _find_place(old, new, gained, new_breaks)
    where = f" at {place}" if place else ""
    yield f"{lead}{where}: {plural(before, 'kernel')} became {now}"
    if why and not more_work:
        yield f"the compiler cannot fuse {why}"
    if old.compiled_bytes and (more_bytes := new.compiled_bytes - old.compiled_bytes) > 0:
        yield f"{format_bytes(more_bytes)} more go through memory"


def _find_place(
    old: Work, new: Work, gained: list[Culprit], new_breaks: list[str]
) -> tuple[str, str]:
    """A line, and what is on it."""
    external = [pair for pair in gained if pair.row.compiled == "external" and pair.row.source]
    if external:
        row = max(external, key=lambda pair: (pair.delta("flops"), pair.delta("calls"))).row
        return row.innermost.source, row.name
    if new_breaks:
        return new_breaks[0].rpartition(" at ")[2], "across a graph break"
    return next((row.source for row, _ in _added_lines(old, new)), ""), ""
