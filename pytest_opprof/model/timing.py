"""Clock readings from one process. Part of the baseline format."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, median
from typing import Annotated

from msgspec import Meta, Struct

from pytest_opprof.model.metrics import REGION, is_part

Positive = Annotated[float, Meta(gt=0)]
#: The name of the fixed task that shows the core's speed. Format 1 also holds other probes.
PROBE = "python"
#: A mean is taken over this many steps, which holds whole periods of 2, 4, 5, 8, 10 and 20.
BLOCK_STEPS = 40
#: A mean this far above the median is gated too. Interrupts seldom lift every block so much.
UNEVEN = 1.25
_BLOCKS = 5  # their median survives two that were interrupted
_BLOCKS_LIMIT_S = 3


class Timing(Struct, omit_defaults=True):
    """A round is `batch` steps; its figures are per step."""

    wall_us: list[Positive] = []
    cpu_us: list[float] = []  # of the measuring thread
    delay_us: list[float] = []  # ready to run but waiting for a core; part of wall_us
    probes_us: dict[str, list[Positive]] = {}  # fixed tasks, timed before each round
    batch: int = 1
    device_us: list[Positive] = []  # device busy time of each profiled step
    means_us: list[Positive] = []  # of each whole block of steps, less any wait for a core
    first_call_us: Positive | None = None
    # By metric, in each round. On a device, a region's busy time in each profiled step.
    parts_us: dict[str, list[Positive]] = {}
    uneven_parts: list[str] = []  # those whose slow steps recur, so that they hold means of blocks
    # Only format 1 recorded these two. No rule reads them, and an update carries them along.
    memory_bytes_per_us: Positive | None = None
    disturbed: Timing | None = None

    def __post_init__(self) -> None:
        columns = (self.cpu_us, self.delay_us, *self.probes_us.values())
        if any(len(column) != len(self.wall_us) for column in columns):
            raise ValueError("the lists of one sample differ in length")


class CompileTime(Struct, frozen=True):
    """What torch.compile took, by stage."""

    dynamo_us: int
    aot_autograd_us: int  # with any backend other than Inductor
    inductor_us: int  # with the C++ or Triton compiler
    caches: str | None = None  # "cold", "warm" or "partly warm"; None if torch does not say

    @property
    def total_us(self) -> int:
        return self.dynamo_us + self.aot_autograd_us + self.inductor_us


class Pair(Struct):
    """A sample of each side, taken under the same conditions."""

    new: Timing
    old: Timing
    root: int = 0  # the pairs of one root share a hash seed and an address layout
    pid: int = 0  # of the new side
    took_s: float = 0.0  # with its set-up
    in_turns: bool = True  # or else one after the other, for want of memory


def steps_us(sample: Timing, metric: str) -> list[float]:
    """Real times of the steps or of a part of them, less any wait for a core."""
    if is_part(metric):
        return sample.parts_us[metric]
    if metric == "mean_us" and sample.means_us:
        return sample.means_us
    if metric == "time_us" and sample.device_us:
        return sample.device_us
    pairs = zip(sample.wall_us, sample.delay_us, strict=True)
    return [max(wall_us - delay_us, 1e-3) for wall_us, delay_us in pairs]


def is_busy_time(sample: Timing, metric: str) -> bool:
    """Whether it is read from a device's kernels, and not from the host's clock."""
    return bool(sample.device_us) and (metric == "time_us" or metric.startswith(REGION))


def median_us(samples: Sequence[Timing], metric: str) -> float:
    """The median over processes of each one's median step."""
    return median(median(steps_us(sample, metric)) for sample in samples)


def median_compile(times: Sequence[CompileTime]) -> CompileTime:
    """One of them, so that its stages add up."""
    return sorted(times, key=lambda time: time.total_us)[(len(times) - 1) // 2]


def looks_uneven(times_us: Sequence[float]) -> bool:
    """A single interrupt can be the cause."""
    return bool(times_us) and fmean(times_us) > UNEVEN * _usual_us(times_us)


def is_uneven(samples: Sequence[Timing]) -> bool:
    """Whether slow steps recur, so that the median leaves much of the time out."""
    usual_us = median(_usual_us(steps_us(sample, "wall_us")) for sample in samples)
    return (
        all(sample.means_us for sample in samples)
        and median_us(samples, "mean_us") > UNEVEN * usual_us
    )


def _usual_us(times_us: Sequence[float]) -> float:
    """If every second step is slow, the median of all lies between them, and so does the mean."""
    return min(median(times_us[first::2]) for first in range(min(2, len(times_us))))


def shows_the_mean(steps: int, spent_s: float) -> bool:
    """Whether an uneven step has been timed for long enough."""
    return steps >= BLOCK_STEPS * (1 if spent_s > _BLOCKS_LIMIT_S else _BLOCKS)
