"""The call of a test function: makes its body the step, and keeps log capture from leaking."""

from __future__ import annotations

import copy
import functools
import inspect
import io
import logging
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opprof.fixture import Opprof
from pytest_opprof.marker import is_perf_test, uses_fixture

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer

__tracebackhide__ = True

_WHOLE_RECORDS = 8  # for a test to inspect; so few are there before a leak is looked for
_MOST_CHARS = 100_000  # of the text that a failure shows


class _Records(list[logging.LogRecord]):
    """A record holds its arguments and its traceback, and through those the step's tensors."""

    is_read = False

    def append(self, record: logging.LogRecord) -> None:
        if not self.is_read:
            return
        if len(self) >= _WHOLE_RECORDS:
            record = copy.copy(record)
            record.msg, record.args, record.exc_info = record.message, None, None
        super().append(record)


class _Text(io.StringIO):
    def write(self, text: str) -> int:
        return super().write(text) if self.tell() < _MOST_CHARS else len(text)


@contextmanager
def light_log_capture(item: pytest.Item) -> Iterator[None]:
    plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        yield
        return
    handlers = plugin.report_handler, plugin.caplog_handler
    originals = [handler.records for handler in handlers]
    for handler in handlers:
        handler.records = _Records()
        handler.records.is_read = handler is plugin.caplog_handler and "caplog" in getattr(
            item, "fixturenames", ()
        )
        if not handler.records.is_read:
            handler.stream = _Text()
    try:
        yield
    finally:
        for handler, records in zip(handlers, originals, strict=True):
            records += handler.records  # caplog.get_records reads the original list
            handler.records = records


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
