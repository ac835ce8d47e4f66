"""Is it slower than the stored samples, which met the machine in another state?"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, quantiles

from pytest_opprof.judge import limits
from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.estimators import Estimate, Noise, difference, time_score
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import Verdict
from pytest_opprof.judge.rule import Interval, classify
from pytest_opprof.model.metrics import is_part
from pytest_opprof.model.timing import PROBE, Timing, is_busy_time, median_us, steps_us

BUSY_MACHINE = (
    "the steps waited for a core so often that their time may read too low; try a quieter machine"
)
BUSIER_MACHINE = (
    "the ranks waited longer for a core than the baseline's did, which may be the cause; try a "
    "quieter machine"
)
_ONLY_THE_LOAD_DIFFERS = (
    "no file or package has changed since the baseline, and other programs kept this machine busy"
)
# One rank's wait is taken out. Those of the other ranks and of gloo's threads come on top of it.
_WAITS_PER_KNOWN_WAIT = 4
_CONTENDED_SHARE = 0.1  # a smaller wait cannot move a time by the default tolerance
_PUNCTUAL = 0.0025  # only a clock brings a third of the steps this close together on a busy core
_STEADIER = 0.75  # of the spread; taking out the wait halves that of a step that only computes


def machine_was_busy(samples: Sequence[Timing]) -> bool:
    """Other programs took the core. They take its caches too, and no wait accounts for that."""
    waited_us = sum(sum(sample.delay_us) for sample in samples)
    return waited_us > _CONTENDED_SHARE * sum(sum(sample.wall_us) for sample in samples)


def may_read_too_low(samples: Sequence[Timing]) -> bool:
    """Taking the wait out is right for a step that needs a fixed amount of CPU, and steadies it.

    A step that follows a clock or a device goes on while it is off the core, and gets no steadier.
    """
    contended = [
        sample
        for sample in samples
        if median(map(operator.truediv, sample.delay_us, sample.wall_us)) > _CONTENDED_SHARE
    ]
    if not contended:
        return False
    raw = sorted(time_us for sample in contended for time_us in sample.wall_us)
    net = sorted(time_us for sample in contended for time_us in steps_us(sample, "wall_us"))
    # Time slices of one length can steady a spin too, but it still ends on time more exactly.
    punctual = _densest_third_us(raw) < min(_PUNCTUAL * median(raw), _densest_third_us(net))
    return punctual or _spread(net) >= _STEADIER * _spread(raw)


def waiting_may_explain(new: Sequence[Timing], old: Sequence[Timing]) -> bool:
    """Whether a job of several ranks may be slower only because the machine is busier."""
    new_us, old_us = (median(median(sample.delay_us) for sample in side) for side in (new, old))
    slower_us = median_us(new, "wall_us") - median_us(old, "wall_us")
    return _WAITS_PER_KNOWN_WAIT * (new_us - old_us) > slower_us


def _spread(times_us: list[float]) -> float:
    first, *_, last = quantiles(times_us, n=10, method="inclusive")
    return math.log(last / first)


def _densest_third_us(ordered_us: list[float]) -> float:
    """The width of the narrowest range that holds a third of the times."""
    apart = max(2, len(ordered_us) // 3)
    return min(map(operator.sub, ordered_us[apart:], ordered_us), default=math.inf)


# Added to the tolerance for the scaled median. Both were chosen on recordings of the trial.
_MARGIN = 0.05
_MARGIN_FOR_SAME_CODE = 0.15
_SURELY_CAUGHT = math.log(1.5)  # the trial seldom shows this rule to catch a smaller slowdown
_CLOSE = 0.02  # half of what three processes usually differ by on a shared machine
_FOLLOWS_A_CLOCK = 0.005  # the trial's spins vary by under 0.004, and its compute by over 0.006
_STEADY_NOISE = Noise(prior=0.01, weight=4, shared=0.01)  # half of _CLOSE
_DEVICE_NOISE = Noise(prior=0.005, weight=4, shared=0.005)  # as for pairs
_HOST_NOISE = Noise(prior=0.025, weight=6, shared=0.02)  # the least that a shared machine shows


def compare_samples(
    evidence: Evidence, rules: Rules, metric: str, tolerance: float | None
) -> Comparison:
    assert evidence.baseline is not None
    limit = math.inf if tolerance is None else math.log1p(tolerance)
    new, old = evidence.record.samples, evidence.baseline.samples
    taken = len(new)
    # A process that raises the suspicion cannot also be the proof.
    if taken > 1 and not rules.update and abs(_log_ratio(new[:1], old, metric)) > limit:
        new = new[1:]
    on_device = is_busy_time(new[0], metric)
    in_one_job = evidence.record.conditions.ranks > 1  # its repeats agree however it is disturbed
    independent = not (evidence.from_files or in_one_job)
    steady = (on_device and not in_one_job) or (independent and _agree_closely(new, old, metric))
    ours, theirs = ([time_score(sample, metric) for sample in side] for side in (new, old))
    live_device = on_device and independent
    noise = _DEVICE_NOISE if live_device else _STEADY_NOISE if steady else _HOST_NOISE
    estimate = difference(ours, theirs, noise)
    estimate = replace(estimate, value=_log_ratio(new, old, metric))
    interval = Interval(*estimate.interval)
    found = Comparison(
        metric, tolerance, estimate.value, interval, new, old, median_us(old, metric)
    )
    if tolerance is None:
        return found
    if estimate.value < -limit and not on_device and may_read_too_low(new):
        return replace(found, verdict="inconclusive", remark=f"; {BUSY_MACHINE}")
    if estimate.value > limit and not on_device:
        in_doubt = Interval(min(interval.low, 0.0), interval.high)
        excused = replace(found, verdict="inconclusive", log_interval=in_doubt)
        if in_one_job and waiting_may_explain(new, old):
            return replace(excused, remark=f"; {BUSIER_MACHINE}")
        if evidence.same_code and not in_one_job and machine_was_busy(new):
            return replace(excused, remark=f"; {_ONLY_THE_LOAD_DIFFERS}")

    fastest = [_fastest_ratio(sample, old, metric) for sample in new]
    scaled = [_scaled_ratio(sample, old, metric) for sample in new]
    enough = limits.is_last_look(evidence, rules)
    if steady or evidence.from_files:
        answer = classify(interval, limit)
        undecided = answer != "unchanged" or estimate.value < -limit
        enough |= taken > limits.FEWEST_TO_CONFIRM
    else:
        margin = math.log1p(tolerance + (_MARGIN_FOR_SAME_CODE if evidence.same_code else _MARGIN))
        interval = _allowing_for_the_machine(estimate, fastest, scaled, limit, margin - limit)
        found, answer = replace(found, log_interval=interval), classify(interval, limit)
        undecided = answer in ("regressed", "improved")
        if not undecided:  # the machine's state leaves the interval too wide to clear anything
            is_near = max(interval.high, min(scaled)) <= max(limit, _SURELY_CAUGHT)
            answer = "unchanged" if estimate.value <= limit and is_near else "inconclusive"
    if answer in ("regressed", "improved") and enough:
        why = limits.why_no_more(evidence)
        remark = f", {limits.confirmation_of(evidence, taken)}" + (f": {why}" if why else "")
        return replace(found, verdict=answer, remark=remark)
    if answer in ("unchanged", "improved"):
        return replace(found, open=undecided)
    if undecided and (why := limits.why_no_more(evidence)):
        far = min(estimate.value, *fastest, *scaled) > max(limits.FAR_PAST_NOISE, limit)
        verdict: Verdict = "regressed" if far else "not_compared"
        return replace(found, verdict=verdict, remark=f", unconfirmed: {why}")
    if evidence.from_files:
        remark = (
            f"these traces cannot tell whether that is within {tolerance:.0%}; record more steps"
        )
    else:
        remark = "stored samples cannot tell that from the machine's noise"
        if evidence.same_code:
            remark += "; no file or package has changed since the baseline"
    return replace(found, verdict="inconclusive", remark=f"; {remark}", open=undecided)


def _allowing_for_the_machine(
    estimate: Estimate, fastest: list[float], scaled: list[float], limit: float, margin: float
) -> Interval:
    """It lies past the limit only if every process's fastest rounds and scaled median do."""
    low, high = estimate.interval
    least = min(estimate.value, *fastest, min(scaled) - margin)
    most = max(estimate.value, *fastest, max(scaled) + margin)
    if max(low, least) > limit:
        low = min(low, least) if low > limit else least
    if min(high, most) < -limit:
        high = max(high, most) if high < -limit else most
    return Interval(low, high)


def _log_ratio(new: Sequence[Timing], old: Sequence[Timing], metric: str) -> float:
    return math.log(median_us(new, metric) / median_us(old, metric))


def _fastest_ratio(sample: Timing, old: Sequence[Timing], metric: str) -> float:
    """By the first decile of the raw times. Other processes only ever add time."""

    def fastest_us(sample: Timing) -> float:
        if metric == "mean_us" and sample.means_us:
            return min(sample.means_us)
        is_corrected = not (is_part(metric) or is_busy_time(sample, metric))
        return _deciles(sample.wall_us if is_corrected else steps_us(sample, metric))[0]

    return math.log(fastest_us(sample) / median(map(fastest_us, old)))


def _scaled_ratio(sample: Timing, old: Sequence[Timing], metric: str) -> float:
    """The ratio of medians, less what the probe puts down to a slower core."""
    ratio = _log_ratio([sample], old, metric)
    if not all(PROBE in timing.probes_us for timing in (sample, *old)) or _follows_a_clock(old):
        return ratio
    on_cpu = median(
        min(1, median(sample.cpu_us) / median_us([sample], "wall_us")) for sample in old
    )
    return ratio - on_cpu * math.log(_probe_us(sample) / median(map(_probe_us, old)))


def _follows_a_clock(samples: Sequence[Timing]) -> bool:
    """By the faster half of the rounds, since a wait for a core can make any step end late."""
    deciles = _deciles([time_us for sample in samples for time_us in sample.wall_us])
    return math.log(median(deciles) / deciles[0]) < _FOLLOWS_A_CLOCK


def _agree_closely(new: Sequence[Timing], old: Sequence[Timing], metric: str) -> bool:
    """Each side's processes with each other, and the core's speed in all of them."""
    groups = [[median_us([sample], metric) for sample in side] for side in (new, old)]
    groups.append([_probe_us(sample) for sample in (*new, *old)])
    return all(math.log(max(group) / min(group)) <= _CLOSE for group in groups)


def _probe_us(sample: Timing) -> float:
    return median(sample.probes_us.get(PROBE, [1.0]))


def _deciles(values: Sequence[float]) -> list[float]:
    return quantiles(values, n=10, method="inclusive") if len(values) > 1 else list(values)
