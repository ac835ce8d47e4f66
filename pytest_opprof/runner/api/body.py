"""Makes the whole test function the step, for a test with the marker and no fixture."""

from __future__ import annotations

import functools
import inspect
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opprof.runner.api.captured_logs import light_log_capture
from pytest_opprof.runner.api.fixture import Opprof
from pytest_opprof.runner.config.marker import is_perf_test, uses_fixture

if TYPE_CHECKING:
    from pytest_opprof.runner.worker.measurer import Measurer

__tracebackhide__ = True


@contextmanager
def measured_body(
    item: pytest.Item, measurers: Callable[[pytest.Item], Measurer]
) -> Iterator[None]:
    if not isinstance(item, pytest.Function) or uses_fixture(item) or not is_perf_test(item):
        with light_log_capture(item) if is_perf_test(item) else nullcontext():
            yield
        return
    body = item.obj
    opprof = Opprof(item, measurers(item))

    @functools.wraps(body)
    def repeated(*args: Any, **kwargs: Any) -> Any:
        return opprof(body, *args, **kwargs)

    @functools.wraps(body)
    async def awaited(*args: Any, **kwargs: Any) -> None:
        for _ in opprof.steps():
            await body(*args, **kwargs)

    item.obj = awaited if inspect.iscoroutinefunction(body) else repeated
    try:
        with light_log_capture(item):
            yield
    finally:
        item.obj = body


def stored_error(item: pytest.Item) -> BaseException | None:
    """How a TestCase method failed or skipped. pytest stores that instead of raising it."""
    stored = getattr(item, "_excinfo", None)
    return stored[0].value if stored else None


def forget_stored_error(item: pytest.Item) -> None:
    item.__dict__.pop("_excinfo", None)


def is_skip(error: BaseException | None) -> bool:
    return isinstance(error, pytest.skip.Exception | unittest.SkipTest)
