"""Our formulas and the user's. Ours give up quietly; a mistake in theirs is an error."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable

from pytest_opprof.count.flops import attention, convolution, matmul, recurrent
from pytest_opprof.count.flops.arguments import arguments
from pytest_opprof.traces.events import Inputs

BUILT_IN = matmul.FORMULAS | convolution.FORMULAS | attention.FORMULAS | recurrent.FORMULAS

# Process-wide like torch's own operator table: conftest.py fills it before any plugin state exists.
REGISTERED: dict[str, Callable[..., int | float]] = {}


class FormulaError(Exception):
    """A formula given to `register_flops` raised, or did not return a count."""


def register_flops(op: str, formula: Callable[..., int | float]) -> None:
    """Counts `op`, such as "mylib::fused_mlp", and all that it calls with `formula`.

    The formula gets one positional argument per argument of the operator: a tensor as its shape,
    a list of tensors as a list of shapes, a number, boolean or list of them as its value, and
    anything else as None. It replaces any earlier formula for `op`, built-in ones included.
    """
    if not isinstance(op, str):
        raise TypeError(f"register_flops: op must be a name such as 'mylib::my_op', not {op!r}")
    if not op.strip():
        raise ValueError("register_flops: op is empty; give a name such as 'mylib::my_op'")
    if (recorded := _as_recorded(op)) != op:
        raise ValueError(f"register_flops: the profiler records {op!r} as {recorded!r}; use that")
    if not callable(formula):
        raise TypeError(f"register_flops: the formula for {op} must be callable, not {formula!r}")
    REGISTERED[op] = formula


def _as_recorded(op: str) -> str:
    op = op.strip()
    if match := re.fullmatch(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.\w+)?", op):
        return f"{match[1]}::{match[2]}"
    return f"aten::{op}" if f"aten::{op}" in BUILT_IN else op


def registered_flops(op: str, inputs: Inputs) -> int:
    args = arguments(inputs)
    try:
        flops: object = REGISTERED[op](*args)
    except Exception as error:
        raise FormulaError(
            f"the FLOP formula for {op} raised {type(error).__name__}: {error}; "
            f"its arguments were {args}"
        ) from error
    if isinstance(flops, numbers.Real) and not isinstance(flops, bool):
        value = int(flops) if isinstance(flops, numbers.Integral) else float(flops)
        if 0 <= value < math.inf:
            return round(value)
    raise FormulaError(
        f"the FLOP formula for {op} returned {flops!r}, not a finite number of at least 0; "
        f"its arguments were {args}"
    )


def built_in_flops(op: str, inputs: Inputs | None) -> int | None:
    """None when the inputs are missing, or are not what the formula was written for."""
    if inputs is None:
        return None
    try:
        flops = BUILT_IN[op](*arguments(inputs))
    except (TypeError, ValueError, LookupError, ArithmeticError):
        return None
    return flops if isinstance(flops, int) and flops >= 0 else None
