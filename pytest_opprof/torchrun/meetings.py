"""Where the ranks meet during a test, and what happens when one of them has left it.

Every meeting names its point. Ranks that are at different points have parted ways: those that are
furthest behind raise, as the rank ahead did, and so catch up with it at the end of the test.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, NoReturn

import msgspec
import pytest
from msgspec import Struct

from pytest_opprof.model.units import name_ranks
from pytest_opprof.record.clock import Clock
from pytest_opprof.torchrun.control_group import JobLost
from pytest_opprof.torchrun.endings import Ending, raise_shared, shared_ending, shared_failure

if TYPE_CHECKING:
    from pytest_opprof.torchrun.control_group import ControlGroup

__tracebackhide__ = True

# How long to wait for the others. To the last two, twice the test's time so far is added.
_USUAL_S = 600  # as NCCL waits: one rank may be loading data, or running a test that others skip
_PROMPT_S = 60  # between steps, or after this rank has failed; as for a replica
_AFTER_A_FAILED_STEP_S = 10  # the others were taking the same step


class Stage(enum.IntEnum):
    RUNNING = 0
    JUDGING = 1
    ENDED = 2
    TORN_DOWN = 3
    EXITING = 4


class Message(Struct):
    stage: Stage
    point: str  # such as "before step 4"
    ending: Ending | None
    data: msgspec.Raw


class Job:
    def __init__(self, group: ControlGroup, session: pytest.Session, timeout_s: float | None):
        self.group = group
        self.in_steps = False
        self._session = session
        self._timeout_s = timeout_s
        self._began_s = Clock.real_s()

    def begin_test(self) -> None:
        self._began_s, self.in_steps = Clock.real_s(), False

    def meet(
        self,
        point: str,
        data: object = None,
        stage: Stage = Stage.RUNNING,
        ending: Ending | None = None,
    ) -> list[Message]:
        own = Message(stage, point, ending, msgspec.Raw(msgspec.json.encode(data)))
        line = msgspec.json.encode(own)
        why = f"{ending.outcome} ({ending.summary})" if ending else f"was {point}"
        while True:
            try:
                lines = self.group.exchange(line, self._patience_s(ending), why)
            except JobLost as lost:
                self._stop(lost)
            messages = [msgspec.json.decode(line, type=Message) for line in lines]
            if all(message.point == point for message in messages):
                return messages
            if stage == min(message.stage for message in messages):
                raise_shared(
                    shared_ending([message.ending for message in messages]) or _parting(messages)
                )

    def end(self, point: str, stage: Stage, ending: Ending | None) -> BaseException | None:
        """Waits until the test has come this far on all ranks. Returns what went wrong on any."""
        try:
            return shared_ending(
                [message.ending for message in self.meet(point, None, stage, ending)]
            )
        except (pytest.fail.Exception, pytest.skip.Exception) as parted:
            return parted

    def gather(self, data: bytes) -> list[bytes]:
        try:
            return self.group.gather(data, self._patience_s(None))
        except JobLost as lost:
            self._stop(lost)

    def _patience_s(self, ending: Ending | None) -> float:
        if self._timeout_s or not (ending or self.in_steps):
            return self._timeout_s or _USUAL_S
        least_s = _AFTER_A_FAILED_STEP_S if ending and self.in_steps else _PROMPT_S
        return least_s + 2 * (Clock.real_s() - self._began_s)

    def _stop(self, lost: JobLost) -> NoReturn:
        self._session.shouldstop = "the ranks cannot go on together"
        raise_shared(shared_failure(str(lost)))


def _parting(messages: list[Message]) -> BaseException:
    at: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        at.setdefault(message.point, []).append(rank)
    places = "; ".join(f"{name_ranks(ranks)} {point}" for point, ranks in at.items())
    return shared_failure(
        f"the ranks parted ways: {places}. All must take the same measurements in the same "
        "order, and leave a loop at the same step",
    )
