"""Tensors that have a shape and hold no data, so that a model of any size fits a CPU runner."""

from __future__ import annotations

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

__tracebackhide__ = True

_NEED_DATA = (DataDependentOutputException, DynamicOutputShapeException)
_ON_META = ("meta tensor", "data-independent implementation", "with Meta tensors")
_NEVER_THE_CAUSE = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<")
_WAY_ROUND = (
    "Leave that line out of the step, or give it a form whose shapes are fixed, such as "
    "torch.where in place of a mask. A tensor that only steers the code can be made outside "
    "fake_tensors(), and read with .tolist() beforehand"
)


class NeedsData(RuntimeError):
    """An operator asked for the values of a tensor that has none."""


class _Mode(FakeTensorMode):
    _depth = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = {}) -> Any:  # noqa: B006
        self._depth += 1
        try:
            return super().dispatch(func, types, args, kwargs)
        except _NEED_DATA:
            if self._depth > 1:  # torch catches these while it tries other ways
                raise
            frames = reversed(traceback.extract_stack())
            raise NeedsData(_describe(f"{func} needs the values of a tensor", frames)) from None
        finally:
            self._depth -= 1


@functools.cache
def _mode() -> _Mode:
    """One for the process, since tensors of two modes cannot meet."""
    mode = _Mode(allow_non_fake_inputs=True)
    # It holds each tensor weakly, and `module.to()` refuses a parameter that anything refers to.
    mode.fake_tensor_converter.set_tensor_memo = lambda *_: None  # type: ignore[method-assign]
    return mode


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Tensors and modules that are made in this block hold no data."""
    with _mode():
        yield


def is_fake_mode_on() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def holds_data(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, FakeTensor) or tensor.is_meta)


def explain_missing_data(error: Exception) -> None:
    """For meta tensors and for the user's own fake mode, where the error is torch's."""
    if isinstance(error, _NEED_DATA) or any(words in str(error) for words in _ON_META):
        frames = reversed(traceback.extract_tb(error.__traceback__))
        error.add_note(_describe("the step needs the values of a tensor", frames))


def _describe(what: str, frames: Iterable[traceback.FrameSummary]) -> str:
    """`frames` are innermost first."""
    standard = sysconfig.get_path("stdlib")
    callers = [
        frame
        for frame in frames
        if not frame.filename.startswith(_NEVER_THE_CAUSE)
        and ("-packages" in frame.filename or not frame.filename.startswith(standard))
    ]
    own = [frame for frame in callers if not frame.filename.startswith(sys.prefix)]
    shown = {f"{f.filename}:{f.lineno}: {f.line}": None for f in (*callers[:1], *own[:1])}
    places = "\n  from ".join(shown)
    return f"{what}, and this one holds no data:\n  at {places}\n{_WAY_ROUND}"
