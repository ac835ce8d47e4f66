"""The dispatcher: a mode that watches operators, custom operators, and a third party's backend."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorWatch(TorchDispatchMode):
    """Calls `before_operator` ahead of every operator. Nothing may compile under it."""

    supports_higher_order_operators = True
    #: Keeps what an operator calls out of the profile. Without data, that is all Python's doing.
    hides_inner = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_bookkeeping(func):
            return func(*args, **kwargs or {})
        # On a device, backward runs on a thread that has no Python caller.
        self.before_operator(sys._getframe().f_back, func, args, kwargs or {})
        with unrecorded(self.hides_inner):
            return func(*args, **kwargs or {})

    def before_operator(self, caller: FrameType | None, func: Any, args: Any, kwargs: Any) -> None:
        raise NotImplementedError


def is_bookkeeping(operator: Any) -> bool:
    """A range of the profiler's, or a fake tensor that is asked for its device."""
    return getattr(operator, "namespace", "") in ("profiler", "prim")


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def leave_mark(label: str) -> None:
    """An event in the running profile, which no dispatch mode sees."""
    with torch._C._profiler._RecordFunctionFast(label):
        pass


@contextmanager
def unrecorded(wanted: bool) -> Iterator[None]:
    if wanted:
        torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        if wanted:
            torch._C._autograd._enable_record_function(True)


def argument_names(operator: Any) -> list[str]:
    return [one.name for one in getattr(getattr(operator, "_schema", None), "arguments", ())]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def third_party_backend() -> str:
    """The name that a PrivateUse1 backend has given itself."""
    return str(torch._C._get_privateuse1_backend_name())


@contextmanager
def visible_custom_ops() -> Iterator[None]:
    """A newer torch calls custom operators by a short cut that the profiler does not see."""
    defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    operators: list[Any] = [getattr(one, "_opoverload", None) for one in defined.values()]
    hidden = [
        operator
        for operator in operators
        if getattr(operator, "_is_pyobj_dispatcher_enabled", bool)()
    ]
    for operator in hidden:
        operator._enable_pyobj_dispatch(False)
    try:
        yield
    finally:
        for operator in hidden:
            operator._enable_pyobj_dispatch(True)
