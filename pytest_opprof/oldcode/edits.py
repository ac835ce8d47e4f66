"""Which of the functions that a step ran differ between the two sides' source."""

from __future__ import annotations

import ast
import difflib
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pytest_opprof.causes.places import Edit
from pytest_opprof.traces.sites import Definition

_MOST_DIFF_LINES = 40  # about a screen
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def find_edits(old: Iterable[Definition], new: Iterable[Definition]) -> list[Edit]:
    old_filenames = {one.file: one.filename for one in old}
    ran: dict[tuple[str, str], set[str]] = {}
    for definition in new:
        ran.setdefault((definition.file, definition.filename), set()).add(definition.function)
    edits = []
    for (file, filename), functions in sorted(ran.items()):
        if file in old_filenames:
            before, now = (_lines(one) for one in (old_filenames[file], filename))
            with suppress(SyntaxError):  # it has been edited since it ran
                edits += _edits_in(file, functions, before, now) if before != now else []
    return edits


def _lines(filename: str) -> list[str]:
    linecache.checkcache(filename)
    return linecache.getlines(filename)


def _edits_in(file: str, functions: set[str], before: list[str], now: list[str]) -> list[Edit]:
    olds, news = (dict(_functions(ast.parse("".join(lines)))) for lines in (before, now))
    edits = []
    for name in sorted(functions & olds.keys() & news.keys()):
        old, new = _statements(olds[name]), _statements(news[name])
        if _meaning(olds[name]) != _meaning(news[name]):
            sides = before[old.start : old.stop], now[new.start : new.stop]
            changes = difflib.SequenceMatcher(None, *sides, autojunk=False).get_opcodes()
            first = next((start for tag, _, _, start, _ in changes if tag != "equal"), 0)
            line = min(new.start + first, new.stop - 1) + 1
            diff = list(difflib.unified_diff(*sides, n=2))[2:]
            hunks = [f"@@ {name}\n" if text.startswith("@@") else text for text in diff]
            text = "".join(hunks[:_MOST_DIFF_LINES]) or "Its signature or a decorator changed.\n"
            edits.append(
                Edit(name, f"{file}:{line}", text + "...\n" * (len(hunks) > _MOST_DIFF_LINES))
            )
    return edits


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        named = isinstance(child, _Function | ast.ClassDef)
        yield from _functions(child, f"{prefix}{child.name}." if named else prefix)  # type: ignore[attr-defined]


def _body(function: _Function) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :] or function.body


def _statements(function: _Function) -> range:
    return range(_body(function)[0].lineno - 1, function.end_lineno or 0)


def _meaning(function: _Function) -> list[str]:
    """Without comments, docstring, annotations and layout."""
    defaults = filter(None, (*function.args.defaults, *function.args.kw_defaults))
    return [ast.dump(node) for node in (*function.decorator_list, *defaults, *_body(function))]
