"""Fails a test with a message and nothing else."""

from __future__ import annotations

from typing import NoReturn

import pytest


def fail(message: str) -> NoReturn:
    # This frame stays visible: when every frame is hidden, pytest adds a line to say so.
    raise pytest.fail.Exception(message, pytrace=False) from None
