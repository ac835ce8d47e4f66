"""Keeps pytest's log capture from holding every step's records, which would look like a leak."""

from __future__ import annotations

import copy
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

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
