"""Times other than the whole step's: its regions, a stream's items, and the first call.

Each goes through the same rules as a step's time, with the samples that have it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_opprof.judge import limits
from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.paired_rule import compare_pairs
from pytest_opprof.judge.result import Part
from pytest_opprof.model.metrics import METRICS, REGION
from pytest_opprof.model.timing import Timing, median_us

FIRST_CALL = "first_call_us"


def having(samples: Sequence[Timing], metric: str) -> list[Timing]:
    return [sample for sample in samples if metric in sample.parts_us]


def comparable_parts(evidence: Evidence) -> Iterator[tuple[str, Evidence]]:
    """Each part that both sides have, with the evidence for it."""
    record, baseline = evidence.record, evidence.baseline
    for metric in record.samples[0].parts_us:
        pairs = [pair for pair in evidence.pairs if len(having([pair.new, pair.old], metric)) == 2]
        old = baseline and replace(baseline, samples=having(baseline.samples, metric))
        if pairs or (old and old.samples and not evidence.pairs):
            new = replace(record, samples=having(record.samples, metric))
            yield metric, replace(evidence, record=new, baseline=old, pairs=pairs)


def compare_first_calls(evidence: Evidence, rules: Rules) -> list[Comparison]:
    if not evidence.cold_starts:
        return []
    cold = replace(evidence, pairs=evidence.cold_starts, baseline=None)
    found = compare_pairs(cold, rules, FIRST_CALL, rules.tolerances[FIRST_CALL])
    # A process gives one reading, which says nothing of its own noise.
    too_few = len(cold.pairs) <= limits.FEWEST_TO_CONFIRM and not limits.is_last_look(cold, rules)
    if not ((found.open or too_few) and evidence.cold_start_failure):
        return [dataclasses.replace(found, open=found.open or too_few)]
    remark = f", unconfirmed: {evidence.cold_start_failure}"
    return [dataclasses.replace(found, verdict="not_compared", remark=remark, open=False)]


def gates_first_call(evidence: Evidence, rules: Rules) -> bool:
    has_reference = evidence.baseline is not None and not (
        evidence.same_code or evidence.same_files
    )
    is_asked = rules.tolerances.get(FIRST_CALL) is not None
    return is_asked and has_reference and bool(evidence.record.samples)


def check_untimed_parts(evidence: Evidence, rules: Rules) -> Iterator[Check]:
    """Those that have a tolerance, and could not be held to it."""
    if gates_first_call(evidence, rules) and not (evidence.cold_starts or rules.update):
        why = evidence.cold_start_failure or evidence.no_source or "the old code did not run"
        reason = f"the first call is compared only in pairs of fresh processes, and {why}"
        yield Check("not_compared", FIRST_CALL, reason)
    for metric in rules.tolerances if evidence.record.samples and evidence.baseline else ():
        if metric.startswith(REGION) and not having(evidence.record.samples[:1], metric):
            reason = (
                f"{METRICS[metric].words} has a tolerance and no time: it ran in no timed step, or "
                "started no kernel"
            )
            yield Check("not_compared", metric, reason)
        elif metric.startswith(REGION) and (gone := _replaced_region(evidence, metric)):
            reason = (
                f"{METRICS[metric].words} is new, and {METRICS[gone].words} is gone. If it was "
                "renamed, give it its old name or update the baseline"
            )
            yield Check("not_compared", metric, reason)


def _replaced_region(evidence: Evidence, metric: str) -> str | None:
    assert evidence.baseline is not None
    old = [pair.old for pair in evidence.pairs] or evidence.baseline.samples
    before = {name for sample in old for name in sample.parts_us if name.startswith(REGION)}
    gone = before - evidence.record.samples[0].parts_us.keys()
    return None if metric in before else min(gone, default=None)


def describe_parts(
    evidence: Evidence, rules: Rules, times: Sequence[Comparison], shown: Sequence[Timing]
) -> list[Part]:
    compared = {time.metric: time for time in times}
    metrics = list(evidence.record.samples[0].parts_us) if shown else []
    parts = []
    for metric in [*metrics, *compared.keys() & {FIRST_CALL}]:
        budget_us = rules.budgets.get(METRICS[metric].budget or "")
        if time := compared.get(metric):
            figures = time.baseline_us, time.change, time.interval, time.tolerance
            parts.append(Part(metric, time.time_us, budget_us, *figures))
        else:
            samples = having(shown, metric) or evidence.record.samples[:1]
            parts.append(Part(metric, median_us(samples, metric), budget_us))
    return parts
