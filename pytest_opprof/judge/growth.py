"""How do a sweep's figures grow with its size, and is that more than before or than is allowed?

A count is nearly always a polynomial in the size. Its degree then follows exactly from its
differences, however large the lower terms are. Any other figure gets an estimate with a margin.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_opprof.judge import limits, policy
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.model.sweeps import FEWEST_SIZES, SWEPT, Growth
from pytest_opprof.model.timing import median_us
from pytest_opprof.model.work import Row, Work, file_of

METRIC = "growth"
_MARGIN = 0.25  # n log n reads as 1.25 at n = 64, and as less above
_AGREEING = 0.15  # two estimates of one smooth curve differ by less
_TIME_NOISE = 1.15  # of each size's fastest process, since the sizes do not take turns
_HIGHEST_POWER = 6
_SUBJECTS = {
    "flops": "FLOPs",
    "allocated_bytes": "allocated bytes",
    "peak_bytes": "peak bytes",
    "time_us": "step times",
}


class Fit(NamedTuple):
    exponent: float
    low: float  # it is surely no less
    high: float
    row: Row | None = None  # the operator behind it

    @property
    def exact(self) -> bool:
        return self.low == self.high


class Point(NamedTuple):
    size: float
    evidence: Evidence


def exact_degree(sizes: Sequence[float], values: Sequence[float]) -> int | None:
    """Of a rising polynomial that fits with a point to spare."""
    points = [(Fraction(size), Fraction(value)) for size, value in zip(sizes, values, strict=True)]
    # Few sizes are enough for one without a constant, or with a constant and one other term.
    for known in (points, [(Fraction(0), Fraction(0)), *points]):
        differences = [value for _, value in known]
        for degree in range(len(known) - 1):
            if len(set(differences)) == 1:
                return degree if differences[0] >= 0 else None
            differences = [
                (differences[n + 1] - differences[n]) / (known[n + degree + 1][0] - known[n][0])
                for n in range(len(differences) - 1)
            ]
    (first_size, first), *rest = points
    for power in range(2, _HIGHEST_POWER):
        slopes = {(value - first) / (size**power - first_size**power) for size, value in rest}
        if len(slopes) == 1 and min(slopes) > 0:
            return power
    return None


def _power(sizes: Sequence[float], values: Sequence[float]) -> float | None:
    """The p of c + a * n**p through three points, if they rise."""
    (_, middle, last), (low, between, high) = (size / sizes[0] for size in sizes), values
    if not low < between < high:
        return None

    def ratio(hundredths: int) -> float:
        return float((last ** (hundredths / 100) - 1) / (middle ** (hundredths / 100) - 1))

    steps = range(1, 100 * _HIGHEST_POWER)
    return bisect_left(steps, (high - low) / (between - low), key=ratio) / 100


def _slope(sizes: Sequence[float], values: Sequence[float]) -> float:
    """Between the two ends, on logarithmic axes. A constant only lowers it."""
    return max(0.0, math.log((values[-1] or 1) / (values[0] or 1)) / math.log(sizes[-1] / sizes[0]))


def fit_count(sizes: Sequence[float], values: Sequence[float]) -> Fit:
    if (degree := exact_degree(sizes, values)) is not None:
        return Fit(degree, degree, degree)
    # A change of kernel or of padding makes one step up, which two estimates do not agree on.
    last = _power(sizes[-3:], values[-3:])
    before = _power(sizes[-4:-1], values[-4:-1]) if len(sizes) > FEWEST_SIZES else None
    slope = _slope(sizes[-2:], values[-2:])
    if last is not None and before is not None and abs(last - before) <= _AGREEING:
        return Fit(last, min(last, before) - _MARGIN, max(last, before) + _MARGIN)
    low = min(slope, _slope(sizes[-3:], values[-3:])) - _MARGIN
    return Fit(round(slope, 2), low, max(slope, last or 0) + _MARGIN)


def fit_time(sizes: Sequence[float], times_us: Sequence[float]) -> Fit:
    """Its lower bound holds even if each reading is off in the direction that flatters growth."""
    first, last = times_us[0], times_us[-1]
    least = _slope(sizes, [first * _TIME_NOISE, last / _TIME_NOISE])
    exponent = _slope(sizes, times_us)
    # Taking a constant out magnifies what is left, and a smaller rise may be the machine's.
    if math.log(last / first) > limits.FAR_PAST_NOISE:
        three, between = (sizes[0], sizes[-2], sizes[-1]), times_us[-2]
        exponent = _power(three, (first, between, last)) or exponent
        for size, time_us in list(zip(sizes, times_us, strict=True))[1:-1]:
            doubted = first / _TIME_NOISE, time_us * _TIME_NOISE, last / _TIME_NOISE
            least = max(least, _power((sizes[0], size, sizes[-1]), doubted) or 0)
    return Fit(round(exponent, 1), min(least, exponent) - _MARGIN, exponent + _MARGIN)


def _fit_work(sizes: Sequence[float], works: Sequence[Work], metric: str) -> Fit:
    """A row that grows faster than the rest sets the degree, however small it still is."""
    whole = fit_count(sizes, [work.median(metric) or 0 for work in works])
    if metric == "peak_bytes":  # another phase of the step may take the peak over
        most = _fit_work(sizes, works, "allocated_bytes").high
        return Fit(min(whole.exponent, most), min(whole.low, most), min(whole.high, most))
    series: dict[object, list[int]] = defaultdict(lambda: [0] * len(sizes))
    rows: dict[object, Row] = {}
    for number, work in enumerate(works):
        for row in work.ops:
            key = row.name, file_of(row.innermost.source), row.innermost.code
            series[key][number] += getattr(row, metric)
            rows[key] = row
    ranked = [
        (exact_degree(sizes, values) or 0 if all(values) else 0, values[-1] - values[0], key)
        for key, values in series.items()
    ]
    degree, _, top = max(ranked, key=lambda entry: entry[:2], default=(0, 0, None))
    if degree < whole.low:
        top = max(ranked, key=lambda entry: entry[1], default=(0, 0, None))[2]
    exponent, low, high = (max(degree, bound) for bound in whole[:3])
    return Fit(degree if low == degree else exponent, low, high, rows.get(top))


def _times_us(points: Sequence[Point]) -> list[float]:
    """By the fastest process, since other programs only ever add time."""
    samples = [point.evidence.samples for point in points]
    if not all(samples):
        return []
    return [min(median_us([sample], "time_us") for sample in own) for own in samples]


def time_is_in_doubt(points: Sequence[Point], rules: Rules) -> bool:
    """Whether further processes must confirm that time grows too fast."""
    at_most = rules.sweep.growth_at_most.get("time_us") if rules.sweep else None
    if at_most is None or len(points) < FEWEST_SIZES or not (times_us := _times_us(points)):
        return False
    return fit_time([point.size for point in points], times_us).low > at_most


def judge_sweep(points: Sequence[Point], results: Sequence[Result], rules: Rules) -> None:
    """Both are in the order of their sizes. The largest's result becomes the sweep's."""
    shown = results[-1]
    if len(results) < FEWEST_SIZES or not all(result.work for result in results):
        return
    checks = []
    for metric in SWEPT:
        for growth, new, old in _fit_both(metric, points, results, rules):
            shown.growth = [*shown.growth, growth]
            # A time's level has a finer rule, and its growth only says more.
            may_rise = metric != "time_us" or "time_us" in shown.regressed
            checks += _check(growth, new, old if may_rise else None)
    figures = (
        f"{_SUBJECTS[growth.metric]} {_adjective(growth.exponent)}" for growth in shown.growth
    )
    sizes = f"from n={points[0].size} to n={points[-1].size}"
    shown.notes.insert(0, f"growth {sizes}: {', '.join(figures)}")
    if checks:
        worst, *others = sorted(checks, key=lambda check: WORST_FIRST.index(check.verdict))
        further = [f"also {check.verdict}: {check.reason}" for check in others]
        if shown.verdict in ("over_budget", "regressed", "not_compared"):
            further.append(
                f"also {shown.verdict}: {'time ' * (shown.metric == 'time_us')}{shown.reason}"
            )
        shown.further_reasons[:0] = further
        is_over = shown.verdict == "over_budget"
        shown.verdict = "over_budget" if is_over else worst.verdict
        shown.metric, shown.reason = METRIC, worst.reason
        shown.fails |= policy.fails(worst, rules)
    for result in results[:-1]:
        is_worse = WORST_FIRST.index(result.verdict) < WORST_FIRST.index(shown.verdict)
        result.folded = not (is_worse or (result.fails and not shown.fails))


def _fit_both(
    metric: str, points: Sequence[Point], results: Sequence[Result], rules: Rules
) -> Iterator[tuple[Growth, Fit, Fit | None]]:
    """Nothing for a metric that was not measured, or is 0 throughout."""
    sizes = [point.size for point in points]
    if metric == "time_us":
        values, olds = _times_us(points), [result.baseline_us for result in results]
    else:
        values = [_count(result.work, metric) or 0 for result in results]
        olds = [_count(result.baseline_work, metric) for result in results]
    if not any(values):
        return
    known = [number for number, value in enumerate(olds) if value is not None]
    old_sizes, old = [sizes[number] for number in known], None
    if metric == "time_us":
        new = fit_time(sizes, values)
        if len(known) >= FEWEST_SIZES:
            old = fit_time(old_sizes, [value for value in olds if value is not None])
    else:
        new = _fit_work(sizes, [result.work for result in results if result.work], metric)
        if len(known) >= FEWEST_SIZES:
            old_works = (results[number].baseline_work for number in known)
            old = _fit_work(old_sizes, [work for work in old_works if work], metric)
    at_most = rules.sweep.growth_at_most.get(metric) if rules.sweep else None
    growth = Growth(metric, sizes, values, new.exponent, new.exact, at_most)
    growth.baseline_values, growth.baseline_exponent = olds, old.exponent if old else None
    # With other sizes than the baseline's, its growth may only have been out of sight.
    yield growth, new, old if len(known) == len(sizes) else None


def _count(work: Work | None, metric: str) -> int | None:
    return work.median(metric) if work else None


def _check(growth: Growth, new: Fit, old: Fit | None) -> list[Check]:
    subject, now = _SUBJECTS[growth.metric], _in_words(new.exponent)
    where = ""
    if row := new.row:
        where = f": {row.name} at {row.innermost.source}" if row.source else f": {row.name}"
    has_risen = old is not None and new.low > old.high
    sentence = f"{subject} grow {now} with n{where}"
    if old is not None and has_risen:
        was = f"grew {_in_words(old.exponent)}" if old.exponent else "did not grow"
        sentence = f"{subject} {was} with n, and now {'grow ' * (not old.exponent)}{now}{where}"
    if growth.at_most is not None and new.low > growth.at_most:
        return [Check("over_budget", METRIC, f"{sentence}; growth_at_most is {growth.at_most:g}")]
    return [Check("regressed", METRIC, sentence)] if has_risen else []


def _in_words(exponent: float) -> str:
    words = {1.0: "linearly", 2.0: "quadratically", 3.0: "cubically"}
    return words.get(exponent, f"as n^{exponent:.2g}")


def _adjective(exponent: float) -> str:
    words = {0.0: "constant", 1.0: "linear", 2.0: "quadratic", 3.0: "cubic"}
    return words.get(exponent, f"as n^{exponent:.2g}")
