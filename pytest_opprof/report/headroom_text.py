"""Headroom as lines for the terminal, and as JSON, whose keys are a promise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pytest_opprof.model.headroom import Headroom, Peaks, Place
from pytest_opprof.model.units import format_bytes, format_flops, format_us, plural, printable

if TYPE_CHECKING:
    from pytest_opprof.judge.result import Result

_SHOWN = 3
_MOST_QUIET_RESULTS = 10
_SLIGHT_SHARE = 0.05
_LEAST_SHOWN_SHARE = 0.005  # of a step, which rounds to 1%


def to_entry(headroom: Headroom | None) -> dict[str, Any] | None:
    if headroom is None:
        return None
    peaks = headroom.peaks
    return {
        "time_us": headroom.time_us,
        "limit_us": headroom.limit_us,
        "fraction": headroom.fraction,
        "uncapped_fraction": headroom.uncapped_fraction,
        "places": [
            {
                "op": place.op,
                "source": place.source or None,
                "module": place.module or None,
                "bound": place.bound,
                "gain_us": place.gain_us,
                "limit_us": place.limit_us,
            }
            for place in headroom.places
        ],
        "unmodelled": [{"op": op, "time_us": us} for op, us in headroom.unmodelled_us.items()],
        "remedies": [
            {
                "kind": remedy.kind,
                "source": remedy.source or None,
                "time_us": remedy.time_us,
                "text": f"{remedy.evidence}: {remedy.advice}",
            }
            for remedy in headroom.remedies
        ],
        "peaks": peaks
        and {"flops_per_s": peaks.flops_per_s, "bytes_per_s": peaks.bandwidth(math.inf)},
        "notes": headroom.notes,
    }


def terminal_lines(results: Sequence[Result], *, verbose: bool) -> Iterator[str]:
    """For a whole run, those with most to gain first. Nothing unless headroom was asked for."""
    found = [(result.label, result.headroom) for result in results if result.headroom]
    found.sort(key=lambda pair: -sum(place.gain_us for place in pair[1].places))
    shown = found if verbose else found[:_MOST_QUIET_RESULTS]
    for label, headroom in shown:
        yield ""
        yield f"headroom of {printable(label)}: {describe_limit(headroom)}"
        yield from _details(headroom)
    if len(shown) < len(found):
        yield f"... and the headroom of {len(found) - len(shown)} more (-v lists them)"
    peaks = [headroom.peaks for _, headroom in shown if headroom.peaks]
    for origin in dict.fromkeys(peak.origin for peak in peaks):
        alike = [peak for peak in peaks if peak.origin == origin]
        rates = {
            dtype: rate / peaks.speed
            for peaks in alike
            for dtype, rate in peaks.flops_per_s.items()
        }
        yield printable(describe_peaks(Peaks(origin, rates, alike[0].bytes_per_s)))
    yield from [""] if shown else []


def to_text(headroom: Headroom) -> str:
    lines = [f"headroom: {describe_limit(headroom)}", *_details(headroom)]
    lines += [printable(describe_peaks(headroom.peaks))] if headroom.peaks else []
    return "\n".join(lines) + "\n"


def describe_limit(headroom: Headroom) -> str:
    if headroom.limit_us is None or not headroom.time_us:
        return "unknown"
    unsure = sum(headroom.unmodelled_us.values()) > _SLIGHT_SHARE * headroom.time_us
    at_least, fraction = "at least " * unsure, headroom.fraction or 0
    percent = f"{fraction:.0%}" if fraction >= 0.01 or unsure else "under 1%"
    return (
        f"takes {format_us(headroom.time_us)}, and the hardware needs {at_least}"
        f"{format_us(headroom.limit_us)}: {at_least}{percent} of its limit"
    )


def describe_peaks(peaks: Peaks) -> str:
    best = {dtype: rate / peaks.speed for dtype, rate in peaks.flops_per_s.items()}
    rates = [f"{format_flops(rate)}/s in {dtype}" for dtype, rate in best.items()]
    slowest, fastest = (format_bytes(peaks.bandwidth(size)) for size in (math.inf, 0))
    memory = f"{slowest}/s" + (f" ({fastest}/s from cache)" if fastest != slowest else "")
    text = f"peaks {peaks.origin}: {', '.join([*rates, memory])}"
    if peaks.speed < 1 and rates:
        used = (f"{format_flops(rate)}/s in {dtype}" for dtype, rate in peaks.flops_per_s.items())
        text += f". The CPU ran at {peaks.speed:.0%} of that, so the roof is {', '.join(used)}"
    return text


def describe_unmodelled(headroom: Headroom, most: int) -> str:
    listed = [f"{op} ({format_us(us)})" for op, us in headroom.unmodelled_us.items()]
    more = f", and {len(listed) - most} more" if listed[most:] else ""
    return f"no model for {', '.join(listed[:most])}{more}"


def _details(headroom: Headroom) -> Iterator[str]:
    least_us = _LEAST_SHOWN_SHARE * (headroom.time_us or 0)
    places = [place for place in headroom.places[:_SHOWN] if place.time_us >= least_us]
    lines = list(map(_describe_place, places))
    lines += [describe_unmodelled(headroom, _SHOWN)] if headroom.unmodelled_us else []
    for remedy in headroom.remedies[:_SHOWN]:
        where = f" at {remedy.source}" if remedy.source else ""
        lines += [f"try{where}: {remedy.advice}"]
        lines += [f"    {remedy.evidence} ({format_us(remedy.time_us)})"]
    lines += headroom.notes
    return (f"    {printable(line)}" for line in lines)


def _describe_place(place: Place) -> str:
    where = "".join(
        [f" at {place.source}" * bool(place.source), f" in {place.module}" * bool(place.module)]
    )
    calls = f", {plural(place.calls, 'call')}" if place.calls > 1 else ""
    bound = f"{place.bound}-bound"
    return f"{format_us(place.gain_us):>8} to gain  {bound:<14}  {place.op}{where}{calls}"
