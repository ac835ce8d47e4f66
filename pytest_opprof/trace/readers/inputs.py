"""An operator's recorded inputs, as Kineto and torch_npu write them."""

from __future__ import annotations

import json
import re
from typing import Any

from msgspec import Raw

from pytest_opprof.trace.model import Inputs

_MOST_REMEMBERED = 100_000
_NOT_TENSORS = ("", "None")


class InputsReader:
    """Operators repeat, so equal inputs are parsed and held once."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, ...], Inputs | None] = {}

    def read(self, dims: Raw, types: Raw, scalars: Raw) -> Inputs | None:
        key = (bytes(dims), bytes(types), bytes(scalars))
        if key in self._seen:
            return self._seen[key]
        inputs = _parse(*key)
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen[key] = inputs
        return inputs


def _parse(*texts: bytes) -> Inputs | None:
    """None where they make no sense: the operator then counts as one without shapes."""
    try:
        shapes, dtypes, scalars = (json.loads(text or b"[]") for text in texts)
        if isinstance(shapes, str):
            shapes = [[int(n) for n in re.findall(r"-?\d+", one)] for one in shapes.split(";")]
            dtypes = [one.strip() for one in (dtypes or "").split(";")]
        if not all(isinstance(one, list) for one in (shapes, dtypes, scalars)):
            return None
        if not all(map(_is_shape, shapes)):
            return None
        dtypes = ["" if one in _NOT_TENSORS else str(one) for one in dtypes]
        values = [_scalar(one) for one in scalars]
    except (ValueError, AttributeError, RecursionError):
        return None
    missing = len(shapes)
    return Inputs(
        shapes, (dtypes + [""] * missing)[:missing], (values + [None] * missing)[:missing]
    )


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(
        (isinstance(size, int) and abs(size) < 2**63) or _is_shape(size) for size in value
    )


def _scalar(text: Any) -> Any:
    # C++ prints a whole float as "1."
    spelled = re.sub(r"(?<=\d)\.(?!\d)", ".0", str(text).lower())
    try:
        return json.loads(spelled, parse_constant=str, parse_int=_integer)
    except ValueError:
        return None


def _integer(text: str) -> int | float:
    return int(text) if len(text) < 19 else float(text)
