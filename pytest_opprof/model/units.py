"""Figures as people read them: three significant digits and a unit, and lists of ranks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from pytest_opprof.model.metrics import REGION


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if abs(value) < 999.5 else f"{value:.0f} {units[-1]}"


def format_us(time_us: float) -> str:
    return _scaled(round(time_us, 3), ("us", "ms", "s"))


def format_bytes(size_bytes: float) -> str:
    return _scaled(size_bytes, ("B", "kB", "MB", "GB", "TB"))


def format_flops(flops: float) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def format_rate(per_s: float) -> str:
    return _scaled(per_s, ("", "k", "M", "G")).strip()


def natural_order(text: str) -> list[str | int]:
    """A key that sorts n=64 before n=128."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def format_change(fraction: float) -> str:
    percent = fraction * 100
    text = f"{percent:+.1f}%" if abs(percent) < 9.95 else f"{percent:+.0f}%"
    return "+0.0%" if text == "-0.0%" else text


def format_metric(metric: str, value: float) -> str:
    """A value of a metric or budget, whose name carries the unit."""
    if metric.endswith("_us") or metric.startswith(REGION):
        return format_us(value)
    if metric.endswith("_bytes"):
        return format_bytes(value)
    if metric.endswith("flops"):
        return format_flops(value)
    return f"{value:.0f}" if abs(value) >= 1e5 else f"{value:g}"


def plural(count: float, noun: str, nouns: str = "") -> str:
    return f"{count:.10g} {noun if count == 1 else nouns or noun + 's'}"


def printable(text: str) -> str:
    """One line, with control characters spelt out, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2, 4 to 63". They must be in order."""
    parts = []
    for _, pairs in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(parts)}"
