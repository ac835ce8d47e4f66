"""Fits sentences to the terminal, a fact on each line."""

from __future__ import annotations

import re
import textwrap

WIDTH = 100
_CONTINUED = " " * 6
# A command stays whole, on a line of its own, so that it can be copied.
_BEFORE_A_COMMAND = re.compile(r"(?<=:) (?=(pytest|opprof|torchrun|mv|mkdir) )")
_BETWEEN_FACTS = re.compile(r"(?<=;) |(?<=\w[.?]) (?=[A-Z])|(?<=[`)]\.) (?=[A-Z])")


def fit_to_width(text: str, indent: str = "") -> list[str]:
    if len(indent + text) <= WIDTH:
        return [indent + text]
    command = []
    if found := _BEFORE_A_COMMAND.search(text):
        text, command = text[: found.start()], [_CONTINUED + text[found.end() :]]
    lines: list[str] = []
    for fact in _columns(text, indent) if "   " in text else _BETWEEN_FACTS.split(text):
        lines += textwrap.wrap(
            fact,
            WIDTH,
            initial_indent=_CONTINUED if lines else indent,
            subsequent_indent=_CONTINUED,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines + command


def _columns(text: str, indent: str) -> list[str]:
    """An operator's figures share a line for as long as they fit."""
    first, *others = text.split("   ")
    lines = [first]
    for column in others:
        if len(f"{_CONTINUED if lines[1:] else indent}{lines[-1]}   {column}") <= WIDTH:
            lines[-1] += f"   {column}"
        else:
            lines.append(column)
    return lines
