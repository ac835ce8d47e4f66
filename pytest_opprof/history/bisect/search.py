"""Finds the commits at which a test regressed.

The search depends on nothing but the answers to its questions, so replaying them resumes it.
Quick readings only steer: it splits the largest rise until that lies between a commit and its
parent. A commit is blamed only when a whole paired run of those two fails the test's own rules.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from posixpath import normpath
from statistics import median, pvariance

from msgspec.structs import replace

from pytest_opprof.history.bisect.readings import (
    Answer,
    Culprit,
    Effort,
    Findings,
    Key,
    Question,
    Reading,
    Target,
    Unresolved,
    choose_target,
)
from pytest_opprof.history.commits import CommitGraph
from pytest_opprof.history.repository import BadInput
from pytest_opprof.judge.paired_rule import PAIR_NOISE
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.units import format_change

_MOST_READINGS = 3  # of one commit: the fewest whose median outvotes an accident
_CLEAR_ERRORS = 2.5  # noise alone rises this far in under 1% of steps
_FEW_SKIPPED = 2  # more in one stretch are probably a run of broken commits


@dataclass(frozen=True)
class Rise:
    """From one measured commit to the next, which are given by their places on the path."""

    low: int
    high: int
    size: float
    error: float

    @property
    def is_clear(self) -> bool:
        return self.size > _CLEAR_ERRORS * self.error


class Levels:
    """A time is a log ratio to the path's first commit, and a count is itself.

    Every time is taken in turns with that one commit, so errors do not add up along the path.
    """

    def __init__(
        self,
        first: float,
        last: float,
        length: int,
        read: Callable[[int], float | None],
        *,
        exact: bool,
    ) -> None:
        self._readings = {0: [first], length - 1: [last]}
        self._tries = {0: _MOST_READINGS}
        self._read = read
        self._exact = exact
        self.skipped: set[int] = set()

    def level(self, place: int) -> float:
        return median(self._readings[place])

    def rise(self, low: int, high: int) -> Rise:
        error = math.hypot(self._error(low), self._error(high))
        return Rise(low, high, self.level(high) - self.level(low), error)

    def rises(self) -> Iterator[Rise]:
        return (self.rise(*ends) for ends in pairwise(sorted(self._readings)))

    def split(self, rise: Rise) -> bool:
        """Measures a commit inside it. False if none is left that might run."""
        inside = range(rise.low + 1, rise.high)
        untried = [place for place in inside if place not in self.skipped]
        if not untried:
            return False
        place = untried[(len(untried) - 1) // 2]
        if len(inside) - len(untried) > _FEW_SKIPPED:
            tried = [rise.low, *sorted(self.skipped.intersection(inside)), rise.high]
            place = sum(max(pairwise(tried), key=lambda ends: ends[1] - ends[0])) // 2
        if (level := self._read(place)) is None:
            self.skipped.add(place)
        else:
            self._readings[place] = [level]
        return True

    def sharpen(self, rise: Rise) -> bool:
        """Measures one of its ends again. False if that can tell no more."""
        place = min(rise.low, rise.high, key=lambda one: self._tries.get(one, 1))
        if self._exact or (tries := self._tries.get(place, 1)) >= _MOST_READINGS:
            return False
        self._tries[place] = tries + 1
        if (level := self._read(place)) is not None:
            self._readings[place].append(level)
        return True

    def _error(self, place: int) -> float:
        if self._exact or place == 0:
            return 0.0
        readings = self._readings[place]
        return math.sqrt(max(PAIR_NOISE.prior**2, pvariance(readings)) / len(readings))


Ask = Callable[[Question], Answer]
_MOST_ACQUITTED = 3  # on one path; after that, the slowdown is spread over many commits


class Search:
    """For the tests that run with the same files from the work tree, `todays`."""

    def __init__(
        self,
        graph: CommitGraph,
        ask: Ask,
        findings: Findings,
        rootdir: str | None,
        todays: tuple[str, ...],
    ) -> None:
        self._graph = graph
        self._ask = ask
        self._findings = findings
        self._rootdir, self._todays = rootdir, todays
        self._asked: Counter[Question] = Counter()
        self._regressed: list[Key] = []
        self._trials: dict[tuple[str, str], list[Reading]] = {}

    def ask(self, effort: Effort, old: str | None, new: str, keys: list[Key]) -> Answer:
        tests = tuple(sorted({key.test for key in keys}))
        question = Question(effort, old, new, tests, self._rootdir, self._todays)
        self._asked[question] += 1
        return self._ask(replace(question, repeat=self._asked[question] - 1))

    def explain(self, readings: list[Reading]) -> None:
        findings = self._findings
        if not any(one.grown for one in readings):  # "no regression" would rest on the unclear
            readings = self._settle(findings.good, findings.bad, readings)
        for reading in readings:
            if reading.verdict in ("inconclusive", "over_budget") and not reading.grown:
                findings.notes.append(f"{reading.key}: {reading.lines[0]}")
                findings.unjudged += reading.verdict == "inconclusive"
        regressed = [one for one in readings if one.grown]
        self._regressed = [one.key for one in regressed]
        targets = [(choose_target(one, metric), one) for one in regressed for metric in one.grown]
        # Counts first, since they are exact and quick. Then the time that is easiest to follow.
        targets.sort(key=lambda both: (both[0].is_time, -both[0].is_time * both[0].rise(both[1])))
        for target, ends in targets:
            self._explain(target, ends)

    def _settle(self, old: str, new: str, readings: list[Reading]) -> list[Reading]:
        """Gives those that were too noisy to judge a second run."""
        unclear = [reading.key for reading in readings if reading.verdict == "inconclusive"]
        again = self.ask("verdict", old, new, unclear) if unclear else Answer()
        seconds = {
            reading.key: reading
            for reading in again.readings
            if reading.key in unclear and reading.compared
        }
        return [seconds.get(reading.key, reading) for reading in readings]

    def _explain(self, target: Target, ends: Reading) -> None:
        findings, graph = self._findings, self._graph
        if self._blamed(target) and target.rise(ends) - self._explained(target) <= target.least:
            return
        path = graph.path(findings.good, findings.bad)
        levels = self._follow(target, path, ends, set(graph.parents), None)
        whole = levels.rise(0, len(path) - 1)
        rest = Rise(0, 0, whole.size - self._explained(target), whole.error * math.sqrt(2))
        blamed = self._blamed(target)
        if not blamed and target.is_time and whole.size <= target.least:
            change = format_change(math.expm1(whole.size))
            findings.notes.append(f"{target.key}: it looked slower at first, then read {change}")
        elif not blamed or (rest.size > target.least and rest.is_clear):
            was = levels.level(0)
            share = math.expm1(rest.size) if target.is_time else rest.size / was if was else None
            findings.unresolved.append(
                Unresolved("gradual", target.key, target.metric, share, path[0], path[-1])
            )
        elif -rest.size > target.least and Rise(0, 0, -rest.size, rest.error).is_clear:
            findings.notes.append(
                f"{target.key}: other commits won some of the {METRICS[target.metric].words} "
                "back. If one undid a culprit, bisect again from there"
            )

    def _follow(
        self, target: Target, path: list[str], ends: Reading, among: set[str], merge: str | None
    ) -> Levels:
        """Blames commits on the path, which `merge` brought in, until its rise is explained."""
        first, last = target.span(ends) or (0, 0)
        levels = Levels(
            first,
            last,
            len(path),
            lambda place: self._read(target, path[0], path[place]),
            exact=not target.is_time,
        )
        inside = self._graph.brought_in(path[0], path[-1])
        judged: set[int] = set()
        acquitted = 0
        while acquitted < _MOST_ACQUITTED:
            rises = (rise for rise in levels.rises() if rise.high not in judged)
            rise = max(rises, key=lambda rise: rise.size, default=None)
            if rise is None:
                break
            rest = levels.rise(0, len(path) - 1).size - self._explained(target, inside)
            unexplained = rest > target.least or not self._blamed(target, inside)
            if not (unexplained or (rise.size > target.least and rise.is_clear)):
                break
            if not rise.is_clear and levels.sharpen(rise):
                continue
            if rise.size <= target.least:
                break
            if levels.split(rise):
                continue
            judged.add(rise.high)
            if not self._judge(target, path[rise.low : rise.high + 1], among, merge):
                acquitted += 1
                while levels.sharpen(rise):  # one of its ends has misled the search
                    pass
        return levels

    def _judge(self, target: Target, step: list[str], among: set[str], merge: str | None) -> bool:
        """Whether it regressed. Any commits between the step's ends do not run."""
        old, new = step[0], step[-1]
        brought = self._graph.brought_in(old, new)
        tips = [parent for parent in self._graph.parents[new] if parent not in step]
        if len(step) == 2 and tips:
            for tip in tips:
                self._enter(target, self._graph.branch(tip, brought & among), brought & among, new)
            if self._blamed(target, brought):
                return True
            if merge and not among.issuperset(tips):
                return False  # a branch caught up with its trunk, whose commits have their own turn
        if (old, new) not in self._trials:
            answer = self.ask("verdict", old, new, self._regressed)
            self._trials[old, new] = self._settle(old, new, answer.readings)
            for reading in self._trials[old, new]:
                if reading.grown and reading.key in self._regressed:
                    self._blame(step, reading, merge)
        return self._blamed(target, {new})

    def _enter(self, target: Target, branch: list[str], among: set[str], merge: str) -> None:
        while len(branch) > 1:
            answer = self.ask("pair", branch[0], branch[-1], [target.key])
            if (ends := answer.about(target.key)) and target.span(ends):
                self._follow(target, branch, ends, among, merge)
                return
            old_failed = ends is not None
            self._skip(branch.pop(0 if old_failed else -1), answer, ends)

    def _read(self, target: Target, first: str, commit: str) -> float | None:
        if target.is_time:
            needs_counts = target.metric in ("mean_us", "compile_us")
            answer = self.ask("pair" if needs_counts else "time", first, commit, [target.key])
        else:
            answer = self.ask("count", None, commit, [target.key])
        reading = answer.about(target.key)
        level = (reading.counts | reading.log_ratios).get(target.metric) if reading else None
        if level is None:
            self._skip(commit, answer, reading)
        return level

    def _skip(self, commit: str, answer: Answer, reading: Reading | None) -> None:
        why = answer.trouble or (reading.lines[0] if reading else "it lacks the measurement")
        self._findings.skipped[commit] = why

    def _blame(self, step: list[str], reading: Reading, merge: str | None) -> None:
        metric, old, new = reading.grown[0], step[0], step[-1]
        if len(step) == 2:
            self._findings.culprits.append(Culprit(new, old, metric, reading, merge))
        else:
            change = reading.change(metric)
            self._findings.unresolved.append(
                Unresolved("skipped", reading.key, metric, change, old, new, tuple(step[1:]))
            )

    def _convictions(self, target: Target, among: set[str] | None) -> list[Reading]:
        return [
            reading
            for (_, new), readings in self._trials.items()
            for reading in readings
            if reading.key == target.key and reading.grown and (among is None or new in among)
        ]

    def _blamed(self, target: Target, among: set[str] | None = None) -> bool:
        return any(
            target.rise(reading) > target.least for reading in self._convictions(target, among)
        )

    def _explained(self, target: Target, among: set[str] | None = None) -> float:
        return sum(map(target.rise, self._convictions(target, among)))


def bisect(graph: CommitGraph, good: str, bad: str, ask: Ask) -> Findings:
    """Raises BadInput if the ends cannot be compared."""
    findings = Findings(good, bad)
    ends = ask(Question("verdict", good, bad))
    searches = [Search(graph, ask, findings, ends.rootdir, ())]
    readings = [ends.readings]
    if lacking := [
        reading.key for reading in ends.readings if reading.counts and not reading.compared
    ]:
        # Today's file serves on every commit, or a later edit of the test would be blamed.
        files = {normpath(f"{ends.rootdir}/{key.test.partition('::')[0]}") for key in lacking}
        searches.append(Search(graph, ask, findings, ends.rootdir, tuple(sorted(files))))
        again = searches[1].ask("verdict", good, bad, lacking)
        readings = [
            [
                reading
                for reading in ends.readings
                if not (reading.key in lacking and again.about(reading.key))
            ],
            [reading for reading in again.readings if reading.key in lacking],
        ]
        if any(reading.compared for reading in readings[1]):
            findings.notes.append(f"today's {', '.join(sorted(files))} ran on the older commits")
    everything = [reading for some in readings for reading in some]
    unusable = [
        f"{reading.key}: {reading.lines[0]}" for reading in everything if not reading.compared
    ]
    findings.measurements, findings.unjudged = len(everything), len(unusable)
    if len(unusable) == len(everything):
        why = unusable[0] if unusable else f"at {bad[:10]}, {ends.trouble or 'no test measured'}"
        why += f" ({ends.trouble})" if unusable and ends.trouble else ""
        raise BadInput(
            f"the two ends cannot be compared: {why}. Choose commits at which the tests run, or "
            "bring today's tests and their helpers along with --copy=PATH"
        )
    findings.notes += [f"not compared: {line}" for line in unusable]
    if ends.trouble and not any(
        reading.grown or reading.verdict == "over_budget" for reading in everything
    ):
        findings.notes.append(f"pytest also reported, at {bad[:10]}: {ends.trouble}")
    for search, some in zip(searches, readings, strict=True):
        search.explain([reading for reading in some if reading.compared])
    if not findings.regressed and findings.unjudged == findings.measurements:
        raise BadInput(
            "no measurement could be judged. Try a quieter machine, or more pairs with "
            f"`-- --opprof-runs=12`. {'; '.join(findings.notes[-3:])}"
        )
    return findings
