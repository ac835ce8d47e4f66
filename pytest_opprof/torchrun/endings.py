"""How a test's failure or skip on one rank becomes that of all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NoReturn

import pytest
from msgspec import Struct

from pytest_opprof.model.units import name_ranks
from pytest_opprof.run.body import is_skip

_MOST_TEXT = 20_000
# An attribute and no subclass, whose name pytest would print.
_SHARED = "opprof_shared"


class Ending(Struct, frozen=True):
    """How a test ended on the rank that caused it."""

    outcome: Literal["failed", "skipped"]
    summary: str
    text: str  # with the traceback


def describe_ending(item: pytest.Item, error: BaseException | None) -> Ending | None:
    """None for a test that passed, or that only followed another rank."""
    if error is None or hasattr(error, _SHARED):
        return None
    if is_skip(error) or isinstance(error, pytest.xfail.Exception):
        return Ending("skipped", sendable(str(error)), "")
    info = pytest.ExceptionInfo.from_exception(error)
    summary = info.exconly().partition("\n")[0][:300]
    return Ending("failed", sendable(summary), sendable(str(item.repr_failure(info))))


def shared_ending(by_rank: Sequence[Ending | None]) -> BaseException | None:
    """What a rank raises when others have failed or skipped."""
    for outcome in ("failed", "skipped"):
        endings = {
            rank: ending
            for rank, ending in enumerate(by_rank)
            if ending and ending.outcome == outcome
        }
        if not endings:
            continue
        ranks, first = name_ranks(list(endings)), next(iter(endings.values()))
        if outcome == "skipped":
            reason = f"on {ranks}: {first.summary}"
            return _shared(pytest.skip.Exception(reason, _use_item_location=True))
        text = "" if first.summary.endswith(first.text) else f"\n\n{first.text}"
        return shared_failure(f"{ranks} failed: {first.summary}{text}")
    return None


def outweighs(shared: BaseException, own: BaseException | None) -> bool:
    return own is None or (is_skip(own) and not is_skip(shared))


def shared_failure(message: str) -> BaseException:
    return _shared(pytest.fail.Exception(message, pytrace=False))


def raise_shared(error: BaseException) -> NoReturn:
    # This frame stays visible: when every frame is hidden, pytest adds a line to say so.
    raise error from None


def sendable(text: str) -> str:
    """The end of a long traceback says the most."""
    return text[-_MOST_TEXT:].encode(errors="replace").decode()


def _shared(error: BaseException) -> BaseException:
    setattr(error, _SHARED, True)
    return error
