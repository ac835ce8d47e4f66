"""Clock readings from one process. Part of the baseline format."""

from __future__ import annotations

import math
from statistics import median
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]


class Timing(Struct, omit_defaults=True):
    """Raw readings in time order. A round is `batch` steps; its figures are per step."""

    wall_us: list[Positive] = []
    cpu_us: list[float] = []  # of the measuring thread
    delay_us: list[float] = []  # ready to run but waiting for a core; part of wall_us
    probes_us: dict[str, list[Positive]] = {}  # fixed tasks, timed just before each round
    batch: int = 1
    device_us: list[Positive] = []  # device busy time of each profiled step

    def __post_init__(self) -> None:
        columns = (self.cpu_us, self.delay_us, *self.probes_us.values())
        if any(len(column) != len(self.wall_us) for column in columns):
            raise ValueError("the lists of one sample differ in length")


def steps_us(sample: Timing, metric: str) -> list[float]:
    """Real step times for "time_us" or "wall_us", less any wait for a core."""
    if metric == "time_us" and sample.device_us:
        return sample.device_us
    pairs = zip(sample.wall_us, sample.delay_us, strict=True)
    return [max(wall_us - delay_us, 1e-3) for wall_us, delay_us in pairs]


def probe_us(sample: Timing) -> float | None:
    """One figure for how fast the core was during the sample."""
    medians_us = [median(column) for column in sample.probes_us.values()]
    return math.prod(medians_us) ** (1 / len(medians_us)) if medians_us else None


def joined(first: Timing, second: Timing) -> Timing:
    return Timing(
        first.wall_us + second.wall_us,
        first.cpu_us + second.cpu_us,
        first.delay_us + second.delay_us,
        {name: column + second.probes_us[name] for name, column in first.probes_us.items()},
        second.batch,
        first.device_us + second.device_us,
    )
