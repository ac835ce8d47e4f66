"""Stores Chrome trace rows by column, for `ChromeRows` in the viewer to put together again.

Rows differ mostly in their numbers. Without those they fall into a few forms, each stored once, so
the browser parses a fraction of the text. The file is still the one that `to_chrome` lays out.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

_TIMES: tuple[str, ...] = ("ts", "dur")  # stored as whole nanoseconds
# JavaScript must hold the difference of two of them exactly.
_MAX_NUMBER = 2**52


def to_columns(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Takes the rows apart. A column's name is its key, after a dot if it lies in `args`."""
    forms: dict[str, int] = {}
    form_of = []
    columns: dict[str, list[int]] = defaultdict(lambda: [0])
    for row in rows:
        numbers = {key: round(row.pop(key) * 1000) for key in _TIMES if key in row}
        if "id" in row and _fits(row["id"]):
            numbers["id"] = row.pop("id")
        args = row.get("args", {})
        numbers.update({f".{key}": args.pop(key) for key in list(args) if _fits(args[key])})
        form_of.append(forms.setdefault(json.dumps([row, list(numbers)]), len(forms)))
        for name, number in numbers.items():
            columns[name].append(number)
    return {
        "forms": [json.loads(form) for form in forms],
        "formOf": form_of,
        "deltas": {
            name: [after - before for before, after in pairwise(numbers)]
            for name, numbers in columns.items()
        },
    }


def _fits(value: object) -> bool:
    return type(value) is int and abs(value) < _MAX_NUMBER
