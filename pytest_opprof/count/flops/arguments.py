"""Recorded inputs as a formula sees them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from pytest_opprof.traces.events import Inputs

Shape = tuple[int, ...]
Formula = Callable[..., int]

# The second row is how older trace files spell them.
_NOT_TENSORS = frozenset(
    {None, "", "Scalar", "ScalarList"}
    | {"Bool", "Device", "Double", "GenericList", "Int", "None", "String", "Tuple"}
)


def arguments(inputs: Inputs) -> list[Any]:
    """A shape for a tensor, a list of shapes for a list of them, else the value or None."""
    found: list[Any] = []
    for shape, dtype, scalar in zip_longest(inputs.shapes, inputs.dtypes, inputs.scalars):
        if shape and isinstance(shape[0], list | tuple):
            found.append([tuple(each) for each in shape])
        elif dtype == "TensorList":
            found.append([])
        elif shape:
            found.append(tuple(shape))
        else:
            found.append(scalar if dtype in _NOT_TENSORS else ())
    return found


def expect(condition: object) -> None:
    """Makes a formula give up on inputs that are not what it was written for."""
    if not condition:
        raise ValueError("unexpected inputs")


def broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in columns)[::-1]


def skipping(count: int, formula: Formula) -> Formula:
    """The formula for an operator that has `count` more arguments in front."""
    return lambda *args: formula(*args[count:])
