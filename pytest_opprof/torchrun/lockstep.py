"""Keeps the ranks of a job on the same step, whatever each of them decides.

A rank that takes one step more than the others waits for ever in its first collective. How many
steps a rank wants depends on its own profiles and clocks, at a dozen places. None of them asks the
others. Two rules cover them all:

- Before every step, the ranks vote. If any rank wants the step, all take it. A rank that has
  nothing left to record waits in `agree` or `finish`, where it takes steps unobserved.
- Timing begins with `agree`, and every reading passes through `highest`. All ranks then have the
  slowest one's times, and so make the same decisions about warm-up, batches and rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.record.ranks import Ranks
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps

__tracebackhide__ = True


class Vote(Struct, array_like=True):
    stepper: int | None = None  # whose step it wants: a speedup has two
    values: Sequence[float] = ()
    out_of_steps: bool = False
    gave_up: str | None = None


#: Gives every rank's vote. It raises unless all ranks name the same point, such as "step 4".
Meet = Callable[[str, Vote], list[Vote]]


class Lockstep(Ranks):
    several = True

    def __init__(self, meet: Meet, steppers: Sequence[Stepper], *, back_to_back: bool) -> None:
        """Steps must be taken through `self.steppers`. `back_to_back` holds for all ranks."""
        self.steppers = [
            _VotingStepper(stepper, number, self, back_to_back)
            for number, stepper in enumerate(steppers)
        ]
        self._meet = meet
        self._given_up = False

    def highest(self, *values: float) -> Sequence[float]:
        votes = self.vote(Vote(values=list(map(float, values))))
        return [max(column) for column in zip(*(vote.values for vote in votes), strict=True)]

    def agree(self, wanted: bool = False) -> Steps[bool]:
        while True:
            votes = self.vote(Vote(values=[float(wanted)]))
            asked = [vote.stepper for vote in votes if vote.stepper is not None]
            if not asked:
                return any(vote.values[0] for vote in votes)
            stepper = self.steppers[asked[0]]
            stepper.prepare_as_voted()
            yield from stepper.run()

    def give_up(self, reason: str) -> None:
        if not self._given_up:  # else the reason is another rank's, and all have heard it
            with suppress(Unmeasurable):
                self.vote(Vote(gave_up=reason))

    def finish(self) -> Steps[None]:
        while True:
            with suppress(OutOfSteps):  # a rank that asked in vain comes here next
                yield from self.agree()
                return

    def vote(self, own: Vote, when: str = "before") -> list[Vote]:
        votes = self._meet(
            f"{when} step {sum(voting_stepper.done for voting_stepper in self.steppers) + 1}", own
        )
        for rank, vote in enumerate(votes):
            if vote.gave_up:
                self._given_up = True
                raise Unmeasurable(f"on rank {rank}, {vote.gave_up}")
        if any(one.out_of_steps for one in votes):
            raise OutOfSteps
        return votes


class _VotingStepper(Stepper):
    def __init__(self, own: Stepper, number: int, ranks: Lockstep, back_to_back: bool) -> None:
        super().__init__()
        self.back_to_back = back_to_back
        self.may_stop_early, self.size = own.may_stop_early, own.size
        self._own = own
        self._number = number
        self._ranks = ranks

    @property
    def innermost(self) -> Stepper:
        return self._own

    def prepare(self) -> None:
        self._ranks.vote(Vote(self._number, out_of_steps=self.left < 1))
        self.prepare_as_voted()

    def prepare_as_voted(self) -> None:
        """After the vote, since a setup or a loader may have collectives too."""
        if self.back_to_back:
            return
        try:
            self._own.prepare()
        except OutOfSteps:
            self._ranks.vote(Vote(out_of_steps=True), "after the setup of")
        # So that no rank's time includes waiting for another's setup.
        self._ranks.vote(Vote(), "after the setup of")

    def run(self, count: int = 1) -> Steps[None]:
        yield from self._own.run(count)
        self.done = self._own.done

    def forget_result_if(self, is_costly: Callable[[Any], bool]) -> None:
        self._own.forget_result_if(is_costly)
        self.owes_result = self._own.owes_result

    def keep_next_result(self) -> None:
        self._own.keep_next_result()

    def rewind(self) -> None:
        self._own.rewind()
