"""One step, measured at several sizes, and how its figures grow with the size."""

from __future__ import annotations

from msgspec import Struct

SWEPT = ("flops", "allocated_bytes", "peak_bytes", "time_us")
FEWEST_SIZES = 3  # two cannot tell a constant from the term that grows


class SweepPoint(Struct):
    sweep: str | None  # its name
    size: int | float  # a whole number stays one on its way to the controller
    growth_at_most: dict[str, float]  # by metric

    @property
    def name(self) -> str:
        """Of the measurement at this size."""
        return " ".join(filter(None, (self.sweep, f"n={self.size}")))


class Growth(Struct):
    """How one metric grows: as the size to the power of `exponent`."""

    metric: str
    sizes: list[int | float]
    values: list[float]
    exponent: float
    exact: bool
    at_most: float | None = None
    baseline_values: list[float | None] = []
    baseline_exponent: float | None = None
