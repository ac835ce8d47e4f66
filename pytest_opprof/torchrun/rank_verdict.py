"""The verdict for a job of several ranks: they share their time, and each has its own work."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.judge.verdict import Decision, decide
from pytest_opprof.judge.work_gate import same_work
from pytest_opprof.model.metrics import COUNTS, METRICS
from pytest_opprof.model.record import RankWork, Record
from pytest_opprof.model.units import name_ranks
from pytest_opprof.model.work import Work

# These last from a collective's start to its end, and so include waiting for the last rank.
_COMMUNICATION = re.compile(r"gloo:|.*(nccl|rccl)\w*Kernel|hcom_", re.IGNORECASE)
_FEW_CALLS = 0.02  # of Python's: FSDP makes a few more on rank 0
_LATE_SHARE = 0.5  # of the slowdown: a rank that is this far behind the quickest explains most


class _Decided(NamedTuple):
    decision: Decision
    ranks: list[int]  # which are equal, and were before
    slowest: int  # of those


def decide_for_ranks(evidence: Evidence, rules: Rules) -> tuple[Decision, int]:
    """The worst rank's decision, and the rank whose timeline shows the cause."""
    record, baseline = evidence.record, evidence.baseline
    size = record.conditions.ranks
    growth_us = [
        _own_us(record.work_of(rank)) - (_own_us(baseline.work_of(rank)) if baseline else 0)
        for rank in range(size)
    ]
    groups, decided = _equal_ranks(record, rules), []
    for ranks in _alike(groups, baseline):
        slowest = max(ranks, key=growth_us.__getitem__)
        decided.append(_Decided(decide(_as_seen_by(slowest, evidence), rules), ranks, slowest))
    worst = min(decided, key=lambda decided: _badness(decided, growth_us))
    result, shown = worst.decision.result, worst.ranks[0]
    result.processes = size
    if result.metric in COUNTS:
        same = (one.ranks for one in decided if one.decision.result.reason == result.reason)
        if len(found := sorted(chain(*same))) < size:
            result.reason = f"on {name_ranks(found)}, {result.reason}"
    if late := _late_ranks(growth_us, _excess_us(result)):
        result.causes.insert(0, f"the others wait for {name_ranks(late)}")
        shown = shown if result.metric in COUNTS else worst.slowest
    if groups[1:]:
        result.notes.append(f"the ranks differ in their work; the counts are rank {shown}'s")
    decisions = [one.decision for one in decided]
    return Decision(result, _to_store(equal_ranks_once(record, rules), decisions, result)), shown


def _to_store(record: Record, decisions: list[Decision], result: Result) -> Record | None:
    """All ranks, if any has changed and none is over its budget."""
    storing = next((decision for decision in decisions if decision.store), None)
    if not (storing and storing.store) or any(d.result.fails and not d.store for d in decisions):
        return None
    result.fails |= storing.result.fails
    return replace(record, samples=storing.store.samples)


def equal_ranks_once(record: Record, rules: Rules) -> Record:
    groups = _equal_ranks(record, rules)[1:]
    return replace(
        record, other_ranks=[RankWork(group, record.work_of(group[0])) for group in groups]
    )


def _equal_ranks(record: Record, rules: Rules) -> list[list[int]]:
    slack = _FEW_CALLS if rules.tolerances.get("python_calls") is None else 0
    groups: list[list[int]] = []
    for rank in range(record.conditions.ranks):
        work = record.work_of(rank)
        equal = (group for group in groups if _equal(record.work_of(group[0]), work, slack))
        if group := next(equal, None):
            group.append(rank)
        else:
            groups.append([rank])
    return groups


def _equal(one: Work, other: Work, slack: float) -> bool:
    def details(work: Work) -> object:
        return work.series, sorted((row.name, row.calls, row.source) for row in work.collectives)

    calls, other_calls = (work.median("python_calls") or 0 for work in (one, other))
    close = abs(calls - other_calls) <= slack * calls
    return close and details(one) == details(other) and same_work(one, other)


def _alike(groups: list[list[int]], baseline: Record | None) -> list[list[int]]:
    """Ranks that are equal now and were equal before need only one decision."""
    alike: dict[tuple[int, int], list[int]] = {}
    for group in groups:
        for rank in group:
            alike.setdefault((group[0], id(baseline and baseline.work_of(rank))), []).append(rank)
    return list(alike.values())


def _as_seen_by(rank: int, evidence: Evidence) -> Evidence:
    record, baseline = evidence.record, evidence.baseline
    if baseline:
        work = baseline.work_of(rank)
        # Rank 0's times are gone if they are another machine's.
        baseline = replace(
            baseline, work=work if baseline.work.profiled_us else work.without_times()
        )
    return replace(evidence, record=replace(record, work=record.work_of(rank)), baseline=baseline)


def _badness(decided: _Decided, growth_us: Sequence[float]) -> tuple[float, ...]:
    """The worst is the lowest. Times break a tie only where a time is the trouble."""
    result = decided.decision.result
    metric = METRICS.get(result.metric or "")
    lateness_us = growth_us[decided.slowest] if _excess_us(result) else 0
    order = WORST_FIRST.index(result.verdict), metric.rank if metric else 0
    return not result.fails, *order, -lateness_us, decided.ranks[0]


def _own_us(work: Work) -> float:
    """A profiled step, without waiting for the other ranks."""
    rows = (*work.regions, *work.kernels)
    return work.profiled_us - sum(row.time_us for row in rows if _COMMUNICATION.match(row.name))


def _excess_us(result: Result) -> float:
    if result.verdict == "over_budget" and result.metric in ("time_us", "wall_us"):
        budget_us = result.budgets[METRICS[result.metric].budget or ""]
        return float(getattr(result, result.metric)) - budget_us
    return result.slower_by_us


def _late_ranks(growth_us: Sequence[float], excess_us: float) -> list[int]:
    least_us = min(growth_us) + _LATE_SHARE * excess_us
    return [rank for rank, one in enumerate(growth_us) if excess_us > 0 and one > least_us]
