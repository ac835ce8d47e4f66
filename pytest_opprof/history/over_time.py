"""Each test's figures over commits, and where one moved to another level and stayed there."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import grey_closing, grey_opening
from scipy.special import ndtri

from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode
from pytest_opprof.history.commits import read_blobs, revisions
from pytest_opprof.history.repository import BadInput
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.timing import median_us
from pytest_opprof.model.units import plural
from pytest_opprof.oldcode.git import HOW_TO_DEEPEN, is_shallow
from pytest_opprof.report.trends import Entry, read_results

PLOTTED = ("time_us", "flops", "peak_bytes")


class Stop(NamedTuple):
    """A place on the horizontal axis: a commit, or one run of it."""

    commit: str
    date: str
    words: str  # the commit's subject, or the run's branch


class Line(NamedTuple):
    test: str
    name: str | None
    machine: str  # with the device and conditions


class Point(NamedTuple):
    stop: int
    value: float | None  # None ends a baseline's line
    interval: tuple[float, float] | None = None


@dataclass
class History:
    stored: bool  # baselines, each of which holds until the next. Else samples from runs
    stops: list[Stop] = field(default_factory=list)
    points: dict[tuple[Line, str], list[Point]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)


def from_baselines(top: Path, folder: str) -> History:
    history = History(stored=True)
    changes = [
        (revision, {path: blob for path, blob in revision.blobs.items() if path.endswith(".json")})
        for revision in revisions(top, folder)
    ]
    contents = read_blobs(top, [blob for _, files in changes for blob in files.values() if blob])
    held: dict[str, set[tuple[Line, str]]] = {}  # by file
    unreadable = 0
    for stop, (revision, files) in enumerate(change for change in changes if change[1]):
        history.stops.append(Stop(revision.commit, revision.date, revision.subject))
        values: dict[tuple[Line, str], float | None]
        values = {key: None for path in files for key in held.pop(path, ())}
        for path, blob in files.items():
            try:
                figures = _stored_figures(folder, path, next(contents)) if blob else {}
            except (CorruptBaseline, NewerBaseline):
                unreadable += 1
            else:
                held[path] = set(figures)
                values |= figures
        for key, value in values.items():
            history.points[key].append(Point(stop, value))
    if not history.points:
        raise BadInput(
            f"no commit holds baselines in {folder}. Commit them, name their folder with "
            "--baselines=DIR, or give the files that --opprof-json wrote"
        )
    if unreadable:
        history.notes.append(f"left out {plural(unreadable, 'unreadable version')} of baselines")
    if is_shallow(top):
        history.notes.append(f"this shallow clone lacks the older commits. {HOW_TO_DEEPEN}")
    return history


def _stored_figures(folder: str, path: str, data: bytes) -> dict[tuple[Line, str], float]:
    baseline, figures = decode(data), {}
    machine = path.removeprefix(f"{folder}/").partition("/")[0]
    for record in baseline.measurements:
        line = Line(baseline.test, record.name, f"{machine}: {record.conditions}")
        if record.samples:
            figures[line, "time_us"] = median_us(record.samples, "time_us")
        for name in record.work.counts.keys() & PLOTTED:
            figures[line, name] = record.work.counts[name].median
    return figures


def from_results(paths: Sequence[Path]) -> History:
    """A folder stands for the JSON files below it."""
    files = (file for p in paths for file in (sorted(p.rglob("*.json")) if p.is_dir() else [p]))
    runs = [(file, read_results(file)) for file in {f.resolve(): f for f in files}.values()]
    history = History(stored=False)
    if all(run.date for _, run in runs):
        runs.sort(key=lambda both: (both[1].commit_date or both[1].date, both[1].date))
    else:
        history.notes.append("some results have no date, so all are in the order given")
    unmeasured = 0
    for stop, (file, run) in enumerate(runs):
        date = (run.commit_date or run.date or "")[:10]
        ran = f"run on {run.date[:10]}" if run.date else file.name
        history.stops.append(
            Stop(run.commit or "", date, ", ".join(filter(None, (run.branch, ran))))
        )
        for entry in run.results:
            if entry.verdict == "unmeasured":
                unmeasured += 1
                continue
            line = Line(entry.test, entry.name, f"{entry.machine or 'unnamed'}: {entry.device}")
            for name in PLOTTED:
                if (value := getattr(entry, name)) is not None:
                    interval = _interval(entry) if name == "time_us" else None
                    history.points[line, name].append(Point(stop, value, interval))
    if not history.points:
        raise BadInput("there is no measurement to plot. Give files that --opprof-json wrote")
    if unmeasured:
        history.notes.append(f"left out {plural(unmeasured, 'unmeasured result')}")
    if len(branches := sorted({run.branch for _, run in runs if run.branch})) > 1:
        history.notes.append(f"these results mix the branches {', '.join(branches[:5])}")
    return history


def _interval(entry: Entry) -> tuple[float, float] | None:
    """That of the change, around the time. It is about another time if one of those decided."""
    if entry.metric in ("wall_us", "mean_us") or not (entry.time_us and entry.change_interval):
        return None
    if entry.change is None or entry.change <= -1:
        return None
    low, high = (entry.time_us * (1 + end) / (1 + entry.change) for end in entry.change_interval)
    return low, high


_FEWEST_RUNS = 3  # at a level; one or two slow nights are accidents
_LEAST_SHIFT = math.log(1.05)  # the tolerance of a paired run
# Schwarz's criterion charges 2 log n variances for a shift. Times have heavier tails than it
# assumes, and a page holds hundreds of series.
_PENALTY = 6
_LEAST_NOISE = 0.005  # so that times which repeat exactly still have a variance
_SLOPE_PENALTY = 4 / 3  # of a shift's, since a slope has two ends to choose
_MOST_SLOPE_ENDS = 100  # every pair of them is tried


class Shift(NamedTuple):
    last_before: int  # a stop
    first_after: int
    before: float
    after: float
    gradual: bool = False  # it took all the runs between those two stops


def find_steps(metric: str, points: Sequence[Point]) -> list[Shift]:
    """For counts and for baselines, whose every change past the tolerance is meant."""
    rules, shifts = METRICS[metric], []
    known = [(point.stop, point.value) for point in points if point.value is not None]
    for (last, before), (first, after) in pairwise(known):
        least = max((rules.tolerance or 0) * min(before, after), rules.least_growth)
        if abs(after - before) > least:
            shifts.append(Shift(last, first, before, after))
    return shifts


def find_shifts(points: Sequence[Point]) -> list[Shift]:
    """For noisy times: the best fit of constant levels to their logarithms, less a penalty."""
    known = [(point.stop, point.value) for point in points if point.value and point.value > 0]
    if len(known) < 2 * _FEWEST_RUNS:
        return []
    logs = np.log([value for _, value in known])
    # From one run to the next, which a few shifts hardly change.
    noise = max(np.median(np.abs(np.diff(logs))) / ndtri(0.75) / math.sqrt(2), _LEAST_NOISE)
    # Peaks and dips of fewer runs are cut off, and then weigh no more than a usual run's noise.
    usual = grey_opening(logs, _FEWEST_RUNS, mode="constant", cval=-np.inf)
    usual = grey_closing(usual, _FEWEST_RUNS, mode="constant", cval=np.inf)
    calmed = np.clip(logs, usual - 2 * noise, usual + 2 * noise)
    penalty = _PENALTY * math.log(len(logs)) * noise**2
    edges = _partition(calmed, penalty)

    def levels() -> list[float]:
        return [float(np.median(logs[start:end])) for start, end in pairwise(edges)]

    while len(edges) > 2 and (sizes := np.abs(np.diff(levels()))).min() < _LEAST_SHIFT:
        del edges[1 + int(sizes.argmin())]
    steps = [
        Shift(edge - 1, edge, math.exp(before), math.exp(after))
        for edge, (before, after) in zip(edges[1:-1], pairwise(levels()), strict=True)
    ]
    return [
        shift._replace(
            last_before=known[shift.last_before][0], first_after=known[shift.first_after][0]
        )
        for shift in _with_slopes(calmed, edges, steps, penalty)
    ]


def _with_slopes(
    logs: NDArray[np.float64], edges: list[int], steps: list[Shift], penalty: float
) -> list[Shift]:
    """Levels fit a gradual change as a staircase. A slope replaces steps that it fits better.

    Shifts are by position in `logs` here. Step n lies between edges n and n + 2.
    """
    costs = [logs[start:end].var() * (end - start) + penalty for start, end in pairwise(edges)]
    candidates = []
    for first, end in combinations(range(len(steps) + 1), 2):
        if len({step.after > step.before for step in steps[first:end]}) > 1:
            continue
        error, slope = _fit_slope(logs, edges[first], edges[end + 1])
        gain = sum(costs[first : end + 1]) - error - (1 + _SLOPE_PENALTY) * penalty
        is_long = slope.first_after - slope.last_before >= _FEWEST_RUNS
        if gain > 0 and is_long and abs(math.log(slope.after / slope.before)) >= _LEAST_SHIFT:
            candidates.append((gain, set(range(first, end)), slope))
    left, slopes = set(range(len(steps))), []
    for _, replaced, slope in sorted(candidates, key=lambda candidate: -candidate[0]):
        if replaced <= left:
            left -= replaced
            slopes.append(slope)
    return sorted([*slopes, *(steps[number] for number in left)])


def _fit_slope(logs: NDArray[np.float64], start: int, end: int) -> tuple[float, Shift]:
    """The best fit of a level, a straight slope and another level, with its squared error."""
    mean, count = logs[start:end].mean(), end - start
    values = logs[start:end] - mean
    ends = np.unique(np.linspace(0, count - 1, _MOST_SLOPE_ENDS).round().astype(int))
    feet, tops = (ends[which] for which in np.triu_indices(len(ends), 1))
    # A regression on the share of the way, which is 0 up to the foot and 1 from the top on.
    widths, above = tops - feet, count - 1 - tops
    shares = (widths + 1) / 2 + above
    spreads = (widths + 1) * (2 * widths + 1) / (6 * widths) + above - shares**2 / count
    sums, moments = np.cumsum(values), np.cumsum(values * np.arange(count))
    products = (moments[tops] - moments[feet] - feet * (sums[tops] - sums[feet])) / widths
    products -= sums[tops]  # all values add up to 0
    best = int((products**2 / spreads).argmax())
    rise = products[best] / spreads[best]
    before = mean - rise * shares[best] / count
    foot, top = start + int(feet[best]), start + int(tops[best])
    slope = Shift(foot, top, math.exp(before), math.exp(before + rise), gradual=True)
    return float(values @ values - rise * products[best]), slope


def _partition(values: NDArray[np.float64], penalty: float) -> list[int]:
    """Optimal partitioning by dynamic programming. The edges include 0 and the length."""
    sums = np.concatenate([[0.0], np.cumsum(values - values.mean())])
    costs = np.full(len(sums), np.inf)  # the squared error of each prefix, less a constant
    costs[0], starts = 0.0, [0] * len(sums)
    for end in range(_FEWEST_RUNS, len(sums)):
        choices = np.arange(end - _FEWEST_RUNS + 1)
        totals = costs[choices] - (sums[end] - sums[choices]) ** 2 / (end - choices) + penalty
        starts[end] = int(totals.argmin())
        costs[end] = totals[starts[end]]
    edges = [len(values)]
    while edges[-1]:
        edges.append(starts[edges[-1]])
    return edges[::-1]
