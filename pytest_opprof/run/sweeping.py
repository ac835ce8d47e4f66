"""Brings the measurements of each sweep together, for the rule on growth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_opprof.judge import limits
from pytest_opprof.judge.growth import Point, judge_sweep, time_is_in_doubt
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.run.pending import PendingVerdict


def ask_for_confirmation(measurements: Sequence[PendingVerdict]) -> bool:
    """Whether any sweep's time seems to grow too fast, so that it now wants further samples."""
    asked = False
    for numbers, points in _sweeps(measurements):
        rules = measurements[numbers[-1]].rules
        if time_is_in_doubt(points, rules):
            asked = True
            for point in points:
                point.evidence.wanted_samples = limits.most_processes(
                    rules.runs, update=rules.update
                )
    return asked


def judge_sweeps(measurements: Sequence[PendingVerdict], decisions: list[Decision]) -> None:
    for numbers, points in _sweeps(measurements):
        results = [decisions[number].result for number in numbers]
        judge_sweep(points, results, measurements[numbers[-1]].rules)
        if results[-1].verdict == "over_budget":
            decisions[numbers[-1]] = Decision(results[-1])


def _sweeps(measurements: Sequence[PendingVerdict]) -> Iterator[tuple[list[int], list[Point]]]:
    sweeps: dict[str | None, dict[int, Point]] = {}
    for number, pending in enumerate(measurements):
        if point := pending.rules.sweep:
            sweeps.setdefault(point.sweep, {})[number] = Point(point.size, pending.evidence)
    for points in sweeps.values():
        yield list(points), list(points.values())
