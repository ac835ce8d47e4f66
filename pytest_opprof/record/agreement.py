"""Is a faster function's result the same as that of the function that it is to beat?"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_opprof.record.stepper import CallStepper, Steps
from pytest_opprof.record.torch_private.fake import holds_data
from pytest_opprof.record.torch_private.results import copy_arrays

__tracebackhide__ = True

# Of a value, and of the tensor's typical value. Another order of summing or TF32 stays within the
# first, and half precision within the second.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 5e-2

Check = Callable[[Any, Any], object]


class WrongResult(AssertionError):
    """The two functions of a speedup disagree."""


class ReferenceStepper(CallStepper):
    """Runs the function to beat, and holds its first result against the faster one's."""

    def __init__(
        self,
        call: Callable[[], Any],
        setup: Callable[[], object] | None,
        faster: CallStepper,
        check: Check | None,
    ) -> None:
        """Without a `check`, the results must be close."""
        super().__init__(call, setup)
        self.notes: list[str] = []
        self._faster = faster
        self._check = check
        self._theirs: Any = None

    def prepare(self) -> None:
        if not self.done:  # a setup or this call may overwrite a buffer that both return
            self._theirs = copy_arrays(self._faster.result)
        super().prepare()

    def run(self, count: int = 1) -> Steps[None]:
        is_first = not self.done
        yield from super().run(count)
        if not is_first:
            return
        theirs, self._theirs = self._theirs, None
        name = getattr(self._faster.function, "__qualname__", "the function")
        if self._check is not None:
            outcome = self._check(theirs, self.result)
            if outcome is not None and not torch.as_tensor(outcome).all():
                raise WrongResult(f"check= rejects the result of {name}")
        elif difference := _differ(theirs, self.result, "result", self.notes):
            raise WrongResult(
                f"{name} does not return what over= returns: {difference}. If that is intended, "
                "pass check=None, or check= a function of both results"
            )


def _differ(ours: Any, theirs: Any, path: str, notes: list[str]) -> str | None:
    if (ours is None) != (theirs is None):
        return f"{path} is None on {'this' if ours is None else 'the other'} side only"
    left, right = _parts(ours), _parts(theirs)
    if (
        left is not None
        and right is not None
        and isinstance(ours, Mapping) == isinstance(theirs, Mapping)
    ):
        if missing := [key for key in (*left, *right) if key not in left or key not in right]:
            return f"{path}[{missing[0]!r}] is missing on one side"
        found = (_differ(left[key], right[key], f"{path}[{key!r}]", notes) for key in left)
        return next(filter(None, found), None)
    tensors = _as_tensor(ours), _as_tensor(theirs)
    if tensors[0] is not None and tensors[1] is not None:
        return _differ_in_values(tensors[0], tensors[1], path)
    if isinstance(ours, str | bytes) and type(ours) is type(theirs):
        return None if ours == theirs else f"{path} is {ours[:40]!r}, and not {theirs[:40]!r}"
    if not notes and (ours is not None or path == "result"):
        kinds = f"{type(ours).__name__} and {type(theirs).__name__}"
        notes.append(
            f"the two results were not compared ({kinds}); check= takes a function that can"
        )
    return None


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _as_tensor(value: Any) -> torch.Tensor | None:
    try:
        if isinstance(value, numbers.Number) or type(value).__name__ == "ndarray":
            value = torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):  # text, objects or a huge integer
        return None
    if not isinstance(value, torch.Tensor) or value.is_nested or not holds_data(value):
        return None
    return value.detach().dequantize() if value.is_quantized else value.detach().to_dense()


def _differ_in_values(ours: torch.Tensor, theirs: torch.Tensor, path: str) -> str | None:
    if ours.shape != theirs.shape:
        return f"{path} has the shape {list(ours.shape)}, and not {list(theirs.shape)}"
    ours, theirs = ours.cpu(), theirs.cpu()
    inexact = [side for side in (ours, theirs) if side.is_floating_point() or side.is_complex()]
    if inexact:
        is_half = any(side.element_size() <= 2 for side in inexact)
        tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        dtype = torch.complex128 if ours.is_complex() or theirs.is_complex() else torch.float64
        ours, theirs = ours.to(dtype), theirs.to(dtype)
        # Each size counts once, since a mask's huge value would hide any error in the others.
        sizes = theirs.abs()[theirs.isfinite() & (theirs != 0)].unique()
        typical = float(sizes.median()) if sizes.numel() else 0.0
        wrong = ~torch.isclose(ours, theirs, tolerance, 2 * tolerance * typical, equal_nan=True)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum()):,} of the {wrong.numel():,} values in {path} differ, as at "
        f"{list(first)}: {ours[first].item():.6g}, and not {theirs[first].item():.6g}"
    )
