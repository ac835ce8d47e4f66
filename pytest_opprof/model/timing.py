"""Clock readings from one process. Part of the baseline format."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]
#: The name of the fixed task that shows the core's speed. Format 1 also holds other probes.
PROBE = "python"


class Timing(Struct, omit_defaults=True):
    """A round is `batch` steps; its figures are per step."""

    wall_us: list[Positive] = []
    cpu_us: list[float] = []  # of the measuring thread
    delay_us: list[float] = []  # ready to run but waiting for a core; part of wall_us
    probes_us: dict[str, list[Positive]] = {}  # fixed tasks, timed before each round
    batch: int = 1
    device_us: list[Positive] = []  # device busy time of each profiled step
    # Only format 1 recorded these two. No rule reads them, and an update carries them along.
    memory_bytes_per_us: Positive | None = None
    disturbed: Timing | None = None

    def __post_init__(self) -> None:
        columns = (self.cpu_us, self.delay_us, *self.probes_us.values())
        if any(len(column) != len(self.wall_us) for column in columns):
            raise ValueError("the lists of one sample differ in length")


class Pair(Struct):
    """Two samples whose rounds were taken in turns."""

    new: Timing
    old: Timing


def steps_us(sample: Timing, metric: str) -> list[float]:
    """Real step times for "time_us" or "wall_us", less any wait for a core."""
    if metric == "time_us" and sample.device_us:
        return sample.device_us
    pairs = zip(sample.wall_us, sample.delay_us, strict=True)
    return [max(wall_us - delay_us, 1e-3) for wall_us, delay_us in pairs]


def median_us(samples: Sequence[Timing], metric: str) -> float:
    """The median over processes of each one's median step."""
    return median(median(steps_us(sample, metric)) for sample in samples)
