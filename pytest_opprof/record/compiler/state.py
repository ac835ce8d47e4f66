"""Whether the compiler is loaded and in use, and keeping it out of the way."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import CodeType

import torch

from pytest_opprof.record.compiler.frames import dynamo_utils, frames_compiled
from pytest_opprof.record.steady import manual_gc


def preload() -> None:
    """Does the second of importing that the first optimizer or compiled function would do."""
    # If it fails here, it fails again in the test that needs it, with a proper report.
    with manual_gc(), suppress(Exception):
        importlib.import_module("torch._dynamo")


@contextmanager
def backward_compiled_afresh() -> Iterator[None]:
    """AOTAutograd's cache knows a custom operator by name, and would serve an older backward."""
    config = importlib.import_module("torch._functorch.config")
    before = config.enable_autograd_cache
    config.enable_autograd_cache = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        config.enable_autograd_cache = before  # type: ignore[attr-defined]


def compiler_in_use() -> bool:
    """Whether anything in this process has been given to torch.compile."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return frames_compiled() > 0 or any(backends.values())


def is_being_compiled() -> bool:
    """Whether Dynamo is tracing the caller, and not running it."""
    return torch.compiler.is_dynamo_compiling()


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is the function that torch.compile returns."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.")


def eager_for_now() -> AbstractContextManager[object]:
    """A compiled function that is called under a dispatch mode would stay eager for good."""
    if dynamo_utils() is None:  # nothing is compiled, and asking would import the compiler
        return nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


@contextmanager
def compiler_left_unimported() -> Iterator[None]:
    """A starting profiler imports the compiler, which takes over a second, to read one setting.

    That setting is about compiled CUDA graphs, and there are none before the import.
    """
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    lazy -= hidden
    try:
        yield
    finally:
        lazy |= hidden
