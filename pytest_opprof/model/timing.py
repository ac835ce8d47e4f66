"""Clock readings from one process. Part of the baseline format."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from statistics import geometric_mean, median
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

Positive = Annotated[float, Meta(gt=0)]
#: A core is calm up to this many times the probes' best level. Its clock alone moves a quarter.
CALM = 1.35
#: These spill out of the core's own cache, so they scatter even while the core is calm.
CACHE_PROBES = ("add", "reread")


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
    own = [us for name, us in probes_us.items() if name not in CACHE_PROBES]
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


def parts_of(sample: Timing) -> list[Timing]:
    return [sample, sample.disturbed] if sample.disturbed else [sample]


def revisited(first: Timing, second: Timing) -> Timing:
    """One process's two samples as one, with calm and slow rounds still apart."""
    parts = [*parts_of(first), *parts_of(second)]
    levels_us = [probe_us(part) or 1.0 for part in parts]
    calm: list[Timing] = []
    slow: list[Timing] = []
    for part, reading_us in zip(parts, levels_us, strict=True):
        (calm if reading_us <= CALM * min(levels_us) else slow).append(part)
    speeds = [one.memory_bytes_per_us for one in (first, second) if one.memory_bytes_per_us]
    return replace(
        reduce(joined, calm),
        memory_bytes_per_us=round(geometric_mean(speeds), 1) if speeds else None,
        disturbed=reduce(joined, slow) if slow else None,
    )
