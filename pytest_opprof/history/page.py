"""The history as one HTML file that needs no network. Python decides, and the script only draws."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_opprof.history.over_time import (
    PLOTTED,
    History,
    Line,
    Point,
    Shift,
    Stop,
    find_shifts,
    find_steps,
)
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.units import format_change, format_metric
from pytest_opprof.report.files import write_whole
from pytest_opprof.report.html import template_environment
from pytest_opprof.report.privacy import HomeHider

_MOST_LISTED = 200  # of the shifts in the table; the charts mark them all


@dataclass
class _Row:
    """All that shifted at once in one measurement, on one machine."""

    number: int  # of the measurement on the page
    label: str
    machine: str
    stop: Stop
    since: Stop | None  # where it began, if it was gradual
    changes: list[tuple[bool, str]] = field(default_factory=list)  # whether it rose, and how
    command: str = ""


def write_page(path: Path, history: History) -> int:
    """Returns the number of shifts."""
    tests: dict[tuple[str, str], list[tuple[Line, str]]] = defaultdict(list)
    for line, metric in history.points:
        tests[line.test, line.name or ""].append((line, metric))
    machines = sorted({line.machine for line, _ in history.points})
    labels, charts = [], []
    rows: dict[tuple[int, int, str, bool], _Row] = {}
    for number, ((test, name), keys) in enumerate(sorted(tests.items())):
        labels.append(f"{test} ({name})" if name else test)
        drawn: dict[str, list[dict[str, Any]]] = {metric: [] for metric in PLOTTED}
        for line, metric in keys:
            points = history.points[line, metric]
            noisy = metric == "time_us" and not history.stored
            shifts = find_shifts(points) if noisy else find_steps(metric, points)
            drawn[metric].append(_drawn(machines.index(line.machine), metric, points, shifts))
            for shift in shifts:
                since = history.stops[shift.last_before] if shift.gradual else None
                row = _Row(
                    number, labels[-1], line.machine, history.stops[shift.first_after], since
                )
                row = rows.setdefault(
                    (-shift.first_after, number, line.machine, shift.gradual), row
                )
                figures = f"{METRICS[metric].words} {_figures(metric, shift)}"
                row.changes.append((shift.after > shift.before, figures))
                row.command = row.command or _bisect_command(history, shift, test)
        charts.append(drawn)
    hider = HomeHider()
    stops = [(stop.commit[:10], stop.date, hider.text(stop.words)) for stop in history.stops]
    shifts_of = [(row.number, machines.index(row.machine)) for row in rows.values()]
    page = (
        template_environment(hider)
        .get_template("history.html.j2")
        .generate(
            history=history,
            labels=labels,
            machines=machines,
            titles={metric: METRICS[metric].words for metric in PLOTTED},
            shifts=[rows[key] for key in sorted(rows)[:_MOST_LISTED]],
            cut=len(rows) > _MOST_LISTED,
            shift_count=len(rows),
            shifted={row.number for row in rows.values()},
            data={
                "stored": history.stored,
                "stops": stops,
                "charts": charts,
                "shiftsOf": shifts_of,
            },
        )
    )
    write_whole(path, (part.encode(errors="backslashreplace") for part in page))
    return len(rows)


def _drawn(
    machine: int, metric: str, points: Sequence[Point], shifts: Sequence[Shift]
) -> dict[str, Any]:
    return {
        "machine": machine,
        "points": [
            (point.stop, *map(_short, (point.value, *(point.interval or ())))) for point in points
        ],
        "shifts": [
            (shift.first_after, shift.after > shift.before, _figures(metric, shift))
            + ((shift.last_before,) if shift.gradual else ())
            for shift in shifts
        ],
    }


def _short(value: float | None) -> float | None:
    """More digits would only make the page larger."""
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _bisect_command(history: History, shift: Shift, test: str) -> str:
    """A baseline's own commit needs no search."""
    old, new = history.stops[shift.last_before].commit, history.stops[shift.first_after].commit
    if history.stored or shift.after < shift.before or not old or new in ("", old):
        return ""
    return shlex.join(["opprof", "bisect", old[:10], new[:10], "--", test])


def _figures(metric: str, shift: Shift) -> str:
    before, after = (format_metric(metric, value) for value in (shift.before, shift.after))
    change = f" ({format_change(shift.after / shift.before - 1)})" if shift.before else ""
    pace = ", gradually" if shift.gradual else ""
    return f"{before} \N{RIGHTWARDS ARROW} {after}{change}{pace}"
