"""Is it slower than the baseline?"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_opprof.judge.correction import corrected_difference
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.scores import may_read_too_low, median_us, ratio_score
from pytest_opprof.judge.statistics import Estimate, Noise, mean_of
from pytest_opprof.model.units import format_change, format_us, plural

STORED_TOLERANCE = 0.10
PAIRED_TOLERANCE = 0.05
RUN_ERROR_RATE = 0.10
_FEWEST_TESTS = 20  # so that a test run on its own is held to 0.5% too
# A machine drifts for minutes in ways that no probe sees, and by about a tolerance. So against a
# stored baseline, the interval must also begin beyond this share of the tolerance.
_CLEARANCE = 0.8
# A few more processes seldom bring back an interval that ends beyond this many tolerances.
_WITHIN_REACH = 1.5
BUSY_MACHINE = (
    "the steps waited for a core so often that their time may read too low; try a quieter machine"
)
# A step may gain this much more from a faster machine than was corrected for.
_UNCORRECTED_GAIN = 0.5
_SLOW_BASELINE = (
    "the machine was slower for the baseline, which may explain this and would hide a slowdown; "
    "record it again with --opprof-update"
)
_NOTABLE_BIAS = 0.1
_HOST_NOISE = Noise(prior=0.025, weight=6, shared=0.02, shared_part=0.1)
PAIR_NOISE = Noise(prior=0.025, weight=5, shared=0.0)
_DEVICE_NOISE = Noise(prior=0.01, weight=4, shared=0.01)


@dataclass(frozen=True)
class Comparison:
    check: Check
    estimate: Estimate
    tolerance: float | None
    baseline_us: float
    corrected: bool  # the machine's state puts the estimate well apart from the real times
    may_regress: bool  # it looks slower, also in the processes that would have to prove it
    may_clear: bool  # more processes have a fair chance of bringing it within the tolerance


def tail(rules: Rules, *, final: bool) -> float:
    """One test's share of the run's error rate, at one look. The last look gets most of it."""
    share = 0.8 if final else 0.2 / max(1, rules.runs - 3 + rules.laps)
    return share * RUN_ERROR_RATE / max(rules.tests, _FEWEST_TESTS)


def confirmation(processes: int) -> str:
    if processes < 2:
        return "unconfirmed"
    return f"confirmed in {plural(processes - 1, 'process', 'processes')}"


def compare_time(evidence: Evidence, rules: Rules, metric: str) -> Comparison:
    assert evidence.baseline is not None
    samples, old = evidence.record.samples, evidence.baseline.samples
    # The first process raises the suspicion, so it cannot also be the proof.
    if evidence.paired:
        samples = samples[1:]
        scores = [ratio_score(*pair, metric) for pair in zip(samples, old, strict=True)]
        overall, proof = mean_of(scores, PAIR_NOISE), mean_of(scores[1:] or scores, PAIR_NOISE)
    else:
        noise = _DEVICE_NOISE if metric == "time_us" and samples[0].device_us else _HOST_NOISE
        allocated = evidence.baseline.work.counts.get("allocated_bytes")
        allocated_bytes = allocated.median if allocated else 0
        overall, proof = (
            corrected_difference(
                new, old, metric, noise, allocated_bytes=allocated_bytes, by_floor=evidence.laps > 0
            )
            for new in (samples, samples[1:] or samples)
        )
    default = PAIRED_TOLERANCE if evidence.paired else STORED_TOLERANCE
    tolerance = rules.tolerances.get(metric, default)
    now_us, baseline_us = median_us(samples, metric), median_us(old, metric)
    measured = math.log(now_us / baseline_us)
    correction = 0.0 if evidence.paired else measured - overall.value
    check, estimate = _judge(evidence, rules, metric, tolerance, overall, proof, correction)

    low, high = (format_change(ratio - 1) for ratio in estimate.ratio_interval)
    figures = (
        f"{'wall time ' if metric == 'wall_us' else ''}{format_us(now_us)}, "
        f"was {format_us(baseline_us)}: {format_change(estimate.ratio - 1)} ({low} to {high})"
    )
    corrected = not evidence.paired and abs(measured - estimate.value) > 0.05
    if corrected:
        figures += " at equal machine speed"
    check.reason = figures + check.reason
    limit = math.inf if tolerance is None else math.log1p(tolerance)
    return Comparison(
        check,
        estimate,
        tolerance,
        baseline_us,
        corrected,
        may_regress=overall.value > limit and (evidence.replicates < 3 or proof.value > limit),
        may_clear=overall.interval[1] <= _WITHIN_REACH * limit,
    )


def _judge(
    evidence: Evidence,
    rules: Rules,
    metric: str,
    tolerance: float | None,
    overall: Estimate,
    proof: Estimate,
    correction: float,
) -> tuple[Check, Estimate]:
    """`correction` is the part of the measured log ratio that was put down to the machine."""
    if tolerance is None:
        moved = abs(overall.value) > math.log1p(STORED_TOLERANCE)
        return Check("unchanged", metric, ", reported only", suspect=moved), overall
    limit = math.log1p(tolerance)
    processes = evidence.replicates
    final = evidence.is_final(rules)
    by_the_clock = not evidence.record.samples[0].device_us or metric == "wall_us"
    if by_the_clock and overall.value < -limit and may_read_too_low(evidence.record.samples):
        return Check("inconclusive", metric, f"; {BUSY_MACHINE}", suspect=True), overall
    if evidence.replica_problem is None and processes >= min(3, rules.runs):
        surely_low, surely_high = proof.bounds(tail(rules, final=final))
        low, high = proof.interval
        if final:
            clearance = 0.0 if evidence.paired else _CLEARANCE * limit
            slower = proof.value > limit and low > clearance
            faster = proof.value < -limit and high < -clearance
        else:  # a later process may meet the machine in the baseline's state
            slower, faster = low - abs(correction) > limit, high + abs(correction) < -limit
        confirmed = f", {confirmation(processes)}"
        shown = proof if final else proof.stopped_early()
        if surely_low > 0 and slower:
            return Check("regressed", metric, confirmed), shown
        if faster and high > _UNCORRECTED_GAIN * correction:
            return Check("inconclusive", metric, f"; {_SLOW_BASELINE}", suspect=True), shown
        if surely_high < 0 and faster:
            return Check("improved", metric, confirmed), shown
    suspect = abs(overall.value) > limit
    # One pair shares one accident of memory layout, which no number of steps averages out.
    may_stop = not suspect and not (evidence.paired and processes < 2)
    if overall.interval[1] <= limit and (final or may_stop):
        return Check("unchanged", metric, ""), overall
    if evidence.from_files:
        why = f"these traces cannot tell whether that is within {tolerance:.0%}; record more steps"
        return Check("inconclusive", metric, f"; {why}", open=not final, suspect=suspect), overall
    why = evidence.replica_problem or (
        f"{plural(processes, 'process', 'processes')} cannot tell whether that is within "
        f"{tolerance:.0%}. {_advice(evidence, overall)}"
    )
    return Check("inconclusive", metric, f"; {why}", open=not final, suspect=suspect), overall


def _advice(evidence: Evidence, estimate: Estimate) -> str:
    if estimate.bias > _NOTABLE_BIAS:
        return "Other processes shared the core; try a quieter machine or --opprof-against"
    if estimate.bias < -_NOTABLE_BIAS:
        return "Other processes shared the baseline's core; record it again with --opprof-update"
    last = "a wider tolerance" if evidence.paired else "--opprof-against"
    return f"Try a quieter machine, a higher --opprof-runs or {last}"
