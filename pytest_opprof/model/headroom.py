"""How far one step is from the hardware's limit: everything that a renderer may show."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Bound = Literal["compute", "memory", "overhead"]
#: Two timings of one thing differ by up to this factor.
NOISE = 1.1


class Peaks(Struct):
    origin: str  # such as "measured on cpu, 1 thread"
    flops_per_s: dict[str, float]  # by dtype, such as "float32"; "tf32" counts as one
    # Each rate holds for data of that many bytes or more, since less data fits a faster cache.
    bytes_per_s: dict[int, float]
    speed: float = 1.0  # the share of its best at which the CPU ran, which `flops_per_s` has in it

    def bandwidth(self, size_bytes: float) -> float:
        """Bytes per second, never less than for any larger size."""
        sizes = [size for size in self.bytes_per_s if size <= size_bytes]
        return max(rate for size, rate in self.bytes_per_s.items() if size >= max(sizes, default=0))


class Place(Struct):
    """The calls of one operator from one line."""

    op: str
    source: str
    module: str
    bound: Bound
    limit_us: float
    gain_us: float
    calls: int = 0
    flops: int = 0
    size_bytes: int = 0

    @property
    def time_us(self) -> float:
        return self.limit_us + self.gain_us


class Remedy(Struct):
    kind: str
    source: str
    time_us: float  # of the operators that it would replace
    evidence: str
    advice: str


class Headroom(Struct):
    """The limit, the places' gains and the unmodelled times add up to `time_us`."""

    time_us: float | None = None  # wall time
    limit_us: float | None = None  # None where it is unknown, and a note says why
    # The limit by the peaks alone, which an operator can beat. `limit_us` never does.
    uncapped_us: float | None = None
    places: list[Place] = []  # most to gain first
    unmodelled_us: dict[str, float] = {}  # by operator, longest first
    remedies: list[Remedy] = []  # most time first
    peaks: Peaks | None = None
    notes: list[str] = []

    @property
    def fraction(self) -> float | None:
        return self._share(self.limit_us)

    @property
    def uncapped_fraction(self) -> float | None:
        return self._share(self.uncapped_us)

    @property
    def beats_peaks(self) -> bool:
        return (self.uncapped_fraction or 0) > NOISE

    def _share(self, time_us: float | None) -> float | None:
        return None if time_us is None or not self.time_us else time_us / self.time_us
