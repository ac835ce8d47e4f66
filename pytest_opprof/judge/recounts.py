"""Is grown work the code's doing? With unseeded data, each process counts something else."""

from __future__ import annotations

import math
from statistics import fmean, stdev

from pytest_opprof.judge.estimators import reach
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.work_gate import compare_work
from pytest_opprof.model.units import format_metric
from pytest_opprof.model.work import Work

# The compiler's counts depend on what a process has run before, so a recount would differ anyway.
_DEPEND_ON_DATA = (
    *("flops", "allocated_bytes", "peak_bytes", "retained_bytes", "host_retained_bytes"),
    *("total_bytes", "syncs", "kernel_count"),
)
FEWEST_RECOUNTS = 2  # a count with few possible values often repeats once by chance
_MOST_RECOUNTS = 5  # with fewer, only a manyfold growth stands out from a spread of some percent
_TAIL = 1e-3  # of a false alarm, and only in a test whose data is not seeded


def weigh_recounts(check: Check, evidence: Evidence, rules: Rules) -> Check:
    """`check` says that a count grew in the first process. It is open while a recount is due."""
    name, taken = check.metric or "", len(evidence.recounts)
    assert evidence.baseline is not None
    conditions = evidence.record.conditions
    alone = evidence.from_files or conditions.ranks > 1 or rules.runs == 1
    if name not in _DEPEND_ON_DATA or conditions.no_data or alone or rules.update:
        return check
    old, may_go_on = evidence.baseline.work, not evidence.cannot_recount
    counted = [work for work in (evidence.record.work, *evidence.recounts) if name in work.counts]
    levels = [_level(name, work) for work in counted]
    if len(set(levels)) == 1:
        wanted = min(FEWEST_RECOUNTS, (rules.runs or math.inf) - 1)
        return Check("regressed", name, check.reason, open=may_go_on and taken < wanted)
    all_grew = all(name in (c.metric for c in compare_work(old, work, rules)) for work in counted)
    # The baseline is one more draw from the same spread.
    old_log, *logs = (math.log1p(max(one, 0)) for one in (_level(name, old), *levels))
    doubt = reach(stdev(logs) * math.sqrt(1 + 1 / len(logs)), len(logs) - 1, _TAIL)
    if (
        all_grew
        and (len(logs) > FEWEST_RECOUNTS or not may_go_on)
        and fmean(logs) - doubt > old_log
    ):
        return check
    low, high = (format_metric(name, round(one, 2)) for one in (min(levels), max(levels)))
    reason = (
        f"{check.reason}, but {len(levels)} runs of the same code gave {low} to {high}. Seed its "
        "random data within the test, and do not take parameters from a set"
    )
    return Check(
        "inconclusive", name, reason, open=may_go_on and all_grew and taken < _MOST_RECOUNTS
    )


def _level(name: str, work: Work) -> float:
    steps = work.series.counts.get(name) if work.series else None
    return fmean(steps) if steps else work.counts[name].median
