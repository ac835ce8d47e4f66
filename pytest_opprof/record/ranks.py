"""What recording asks of the other ranks. torchrun/lockstep.py answers for a job of several."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_opprof.record.stepper import Steps


class Ranks:
    """A process on its own, which has nobody to agree with."""

    several = False

    def highest(self, *values: float) -> Sequence[float]:
        """Each value's highest on any rank. All ranks must have come from `agree` alike."""
        return values

    def agree(self, wanted: bool = False) -> Steps[bool]:
        """Waits for all ranks, and says whether any of them wants it."""
        yield from ()
        return wanted

    def give_up(self, reason: str) -> None:
        """Makes the measurement `Unmeasurable` on the other ranks too."""

    def finish(self) -> Steps[None]:
        yield from ()


ONE_PROCESS = Ranks()
