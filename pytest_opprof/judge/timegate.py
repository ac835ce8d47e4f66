"""Is it slower than the baseline?"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_opprof.analysis.units import format_change, format_us, plural
from pytest_opprof.judge.evidence import Evidence, Finding, Rules
from pytest_opprof.judge.scores import median_us, real_score
from pytest_opprof.judge.statistics import Estimate, Noise, difference

STORED_TOLERANCE = 0.10
RUN_ERROR_RATE = 0.05
_HOST_NOISE = Noise(prior=0.035, weight=4, shared=0.02)
_DEVICE_NOISE = Noise(prior=0.01, weight=4, shared=0.01)


@dataclass(frozen=True)
class Comparison:
    finding: Finding
    estimate: Estimate
    tolerance: float | None
    baseline_us: float


def tail(rules: Rules) -> float:
    """One test's share of the run's error rate, at one look."""
    return RUN_ERROR_RATE / (max(rules.tests, 10) * max(1, rules.runs - 2))


def confirmation(processes: int) -> str:
    if processes < 2:
        return "unconfirmed"
    return f"confirmed in {plural(processes - 1, 'process', 'processes')}"


def compare_time(evidence: Evidence, rules: Rules, metric: str) -> Comparison:
    assert evidence.baseline is not None
    samples, old = evidence.record.samples, evidence.baseline.samples
    noise = _DEVICE_NOISE if metric == "time_us" and samples[0].device_us else _HOST_NOISE
    scores = [real_score(sample, metric) for sample in samples]
    old_scores = [real_score(sample, metric) for sample in old]
    overall = difference(scores, old_scores, noise)
    # The first process raised the suspicion, so it cannot also be the proof.
    proof = difference(scores[1:] or scores, old_scores, noise)
    tolerance = rules.tolerances.get(metric, STORED_TOLERANCE)
    finding, estimate = _judge(evidence, rules, metric, tolerance, overall, proof)

    now_us, baseline_us = median_us(samples, metric), median_us(old, metric)
    low, high = (format_change(ratio - 1) for ratio in estimate.ratio_interval)
    figures = (
        f"{'wall time ' if metric == 'wall_us' else ''}{format_us(now_us)}, "
        f"was {format_us(baseline_us)}: {format_change(estimate.ratio - 1)} ({low} to {high})"
    )
    finding.reason = figures + finding.reason
    return Comparison(finding, estimate, tolerance, baseline_us)


def _judge(
    evidence: Evidence,
    rules: Rules,
    metric: str,
    tolerance: float | None,
    overall: Estimate,
    proof: Estimate,
) -> tuple[Finding, Estimate]:
    if tolerance is None:
        return Finding("unchanged", metric, ", reported only"), overall
    limit = math.log1p(tolerance)
    processes = len(evidence.record.samples)
    final = evidence.is_final(rules)
    if evidence.replica_problem is None and processes >= min(3, rules.runs):
        surely_low, surely_high = proof.bounds(tail(rules))
        # Stop early only when the whole interval is past the tolerance.
        low, high = (proof.value, proof.value) if final else proof.bounds()
        confirmed = f", {confirmation(processes)}"
        if surely_low > 0 and low > limit:
            return Finding("regressed", metric, confirmed), proof
        if surely_high < 0 and high < -limit:
            return Finding("improved", metric, confirmed), proof
    suspect = abs(overall.value) > limit
    if overall.bounds()[1] <= limit and (final or not suspect):
        return Finding("unchanged", metric, ""), overall
    why = evidence.replica_problem or (
        f"{plural(processes, 'process', 'processes')} cannot tell whether that is within "
        f"{tolerance:.0%}. Try a quieter machine, more --opprof-runs or --opprof-against"
    )
    return Finding("inconclusive", metric, f"; {why}", open=not final, suspect=suspect), overall
