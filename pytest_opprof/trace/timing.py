"""Clock readings from one process. Part of the baseline format."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import geometric_mean, median
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]
#: A core is calm up to this many times the probes' best level. Its clock alone moves a quarter.
CALM = 1.35
# This one spills out of the core's own cache, so it scatters even while the core is calm.
_PROBE_OF_THE_SHARED_CACHE = "add"


class Timing(Struct, omit_defaults=True):
    """Raw readings in time order. A round is `batch` steps; its figures are per step."""

    wall_us: list[Positive] = []
    cpu_us: list[float] = []  # of the measuring thread
    delay_us: list[float] = []  # ready to run but waiting for a core; part of wall_us
    probes_us: dict[str, list[Positive]] = {}  # fixed tasks, timed around each round
    batch: int = 1
    device_us: list[Positive] = []  # device busy time of each profiled step
    memory_bytes_per_us: Positive | None = None  # how fast memory could be read at the time
    #: The rounds in which the core was slow, if the ones above are those in which it was calm.
    disturbed: Timing | None = None

    def __post_init__(self) -> None:
        columns = (self.cpu_us, self.delay_us, *self.probes_us.values())
        if any(len(column) != len(self.wall_us) for column in columns):
            raise ValueError("the lists of one sample differ in length")
        if self.disturbed is not None and not self.disturbed.wall_us:
            raise ValueError("a sample's disturbed rounds are empty")


def steps_us(sample: Timing, metric: str) -> list[float]:
    """Real step times for "time_us" or "wall_us", less any wait for a core."""
    if metric == "time_us" and sample.device_us:
        return sample.device_us
    pairs = zip(sample.wall_us, sample.delay_us, strict=True)
    return [max(wall_us - delay_us, 1e-3) for wall_us, delay_us in pairs]


def level_us(probes_us: Mapping[str, float]) -> float:
    """One figure for the state of the core."""
    own = [us for name, us in probes_us.items() if name != _PROBE_OF_THE_SHARED_CACHE]
    return geometric_mean(own or probes_us.values())


def probe_us(sample: Timing) -> float | None:
    """The level during the sample."""
    medians_us = {name: median(column) for name, column in sample.probes_us.items()}
    return level_us(medians_us) if medians_us else None


def joined(first: Timing, second: Timing) -> Timing:
    return Timing(
        first.wall_us + second.wall_us,
        first.cpu_us + second.cpu_us,
        first.delay_us + second.delay_us,
        {name: column + second.probes_us[name] for name, column in first.probes_us.items()},
        second.batch,
        first.device_us + second.device_us,
    )
