"""Where things go in the roofline plot. Positions are percentages of logarithmic axes."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_opprof.model.headroom import Headroom, Place
from pytest_opprof.model.units import format_bytes, format_flops
from pytest_opprof.report.headroom_text import describe_limit, describe_peaks, describe_unmodelled

_MOST_TICKS = 6
_MARGIN = 1.6  # a factor, beyond the outermost values
_CLOSE = 5  # percent, about the size of a number
_RADIUS_PX = (6, 16)


class Dot(NamedTuple):
    number: int  # in the table of places
    place: Place
    x: float
    y: float
    radius_px: float


class Line(NamedTuple):
    label: str
    x1: float
    y1: float
    x2: float
    y2: float


class Roofline(NamedTuple):
    dots: list[Dot]
    numbered: list[Dot]  # those whose numbers do not overlap
    ceilings: list[Line]  # one per dtype
    slopes: list[Line]  # memory, and then the cache if it is known
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Axis:
    def __init__(self, values: list[float]) -> None:
        self.least = min(values) / _MARGIN
        self._low, self._high = math.log10(self.least), math.log10(max(values) * _MARGIN)

    def at(self, value: float) -> float:
        return round(100 * (math.log10(value) - self._low) / (self._high - self._low), 1)

    @property
    def ticks(self) -> list[float]:
        stride = math.ceil((self._high - self._low) / _MOST_TICKS)
        powers = range(math.ceil(self._low), math.floor(self._high) + 1, stride)
        return [10.0**power for power in powers]


def roofline(headroom: Headroom) -> Roofline | None:
    """None if every place is mere overhead."""
    peaks = headroom.peaks
    places = [
        (number, place)
        for number, place in enumerate(headroom.places, 1)
        if place.size_bytes and place.time_us and (place.flops or place.bound == "memory")
    ]
    if not (places and peaks and headroom.time_us):
        return None
    rates = (peaks.bandwidth(math.inf), peaks.bandwidth(0))
    # In this order, "memory" names the slope if there is only one.
    bandwidths = dict(sorted({max(rates): "cache", min(rates): "memory"}.items()))
    top = max(peaks.flops_per_s.values(), default=max(rates))
    corners = [rate / each for rate in (top, *peaks.flops_per_s.values()) for each in bandwidths]
    counted = [place.flops / place.size_bytes for _, place in places if place.flops]
    # A log axis has no zero, so places without FLOPs stand left of all others. Their height then
    # shows their bytes per second against the slopes.
    leftmost = min(corners + counted) / 5
    points = []
    for number, place in places:
        intensity = place.flops / place.size_bytes or leftmost
        points.append(
            (number, place, intensity, 1e6 * intensity * place.size_bytes / place.time_us)
        )
    x = _Axis([*counted, *corners, leftmost, 2 * max(corners)])
    y = _Axis([point[3] for point in points] + [*peaks.flops_per_s.values(), top, top / 10])
    x_ticks = [(x.at(tick), f"{tick:g}") for tick in x.ticks]
    if len(counted) < len(places):
        clear = [tick for tick in x_ticks if tick[0] > x.at(leftmost) + 2 * _CLOSE]
        x_ticks = [(x.at(leftmost), "none"), *clear]

    def line(label: str, start: tuple[float, float], end: tuple[float, float]) -> Line:
        return Line(label, x.at(start[0]), 100 - y.at(start[1]), x.at(end[0]), 100 - y.at(end[1]))

    slopes = []
    for rate, name in bandwidths.items():
        start = max(x.least, y.least / rate)
        label = f"{name}, {format_bytes(rate)}/s"
        slopes.append(line(label, (start, start * rate), (top / rate, top)))
    ceilings = []
    for rate in dict.fromkeys(peaks.flops_per_s.values()):
        dtypes = " and ".join(name for name, same in peaks.flops_per_s.items() if same == rate)
        corner = (rate / max(bandwidths), rate)
        slowed = f" ({peaks.speed:.0%} of its peak)" if peaks.speed < 1 else ""
        label = f"{dtypes}, {format_flops(rate)}/s{slowed}"
        ceilings.append(line(label, corner, corner)._replace(x2=100))
    least_px, most_px = _RADIUS_PX
    dots = [
        Dot(
            number,
            place,
            x.at(intensity),
            100 - y.at(rate),
            round(least_px + (most_px - least_px) * math.sqrt(place.time_us / headroom.time_us), 1),
        )
        for number, place, intensity, rate in points
    ]
    numbered: list[Dot] = []
    for dot in dots:
        if all(max(abs(dot.x - one.x), abs(dot.y - one.y)) > _CLOSE for one in numbered):
            numbered.append(dot)
    return Roofline(
        dots,
        numbered,
        ceilings,
        slopes,
        x_ticks,
        [(100 - y.at(tick), f"{format_flops(tick)}/s") for tick in y.ticks],
    )


#: What roofline.html.j2 calls.
TEMPLATE_FUNCTIONS = {
    one.__name__: one for one in (roofline, describe_limit, describe_peaks, describe_unmodelled)
}
