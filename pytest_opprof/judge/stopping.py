"""Which sample to take next, if any. Nothing else decides when sampling ends."""

from __future__ import annotations

from typing import NamedTuple

from pytest_opprof.judge import limits
from pytest_opprof.judge.checks import assess, is_outdated, must_store
from pytest_opprof.judge.compile_rule import can_pair_compiles, wants_cold_compile
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.recounts import FEWEST_RECOUNTS
from pytest_opprof.judge.result import Verdict
from pytest_opprof.model.metrics import COUNTS

_NOT_BY_KERNELS = ("graph_nodes", "recompiles", "compile_us", "first_call_us")


class Need(NamedTuple):
    paired: bool
    number: int  # which further process, or pair of processes, from 1
    likely: int  # how many will probably be needed, so that they can start together
    cold_compile: bool = False  # and no step's time
    count_only: bool = False  # the old side's work if `paired`, and else this side's again


def next_sample(evidence: Evidence, rules: Rules) -> Need | None:
    if evidence.failure("input", "this side"):
        return None
    if evidence.unmeasured_reason:  # which passes only if the other side lacks the test
        ask = evidence.old_side == "ref" and evidence.can_pair and not evidence.excused
        return Need(True, 1, 1, count_only=True) if ask and not evidence.old_record else None
    needs = (_next_timing, _next_count, _next_compile)
    return next(filter(None, (need(evidence, rules) for need in needs)), None)


def _next_count(evidence: Evidence, rules: Rules) -> Need | None:
    counts = [one for one in assess(evidence, rules).checks if one.metric in COUNTS]
    differs = evidence.old_work_differs or any(one.verdict != "over_budget" for one in counts)
    if differs and evidence.only_hardware_differs and evidence.can_pair and not evidence.old_record:
        return Need(True, 0, 0, count_only=True)  # apart from the pairs, whose sides must do alike
    settled = any(_fails(one.verdict, rules) and not one.open for one in counts)
    if settled or not any(one.open for one in counts):
        return None
    number = len(evidence.recounts) % FEWEST_RECOUNTS + 1
    return Need(False, number, FEWEST_RECOUNTS, count_only=True)


def lines_would_explain(evidence: Evidence, rules: Rules) -> bool:
    """Whether the test fails for something that a fused kernel may be behind."""
    if evidence.unmeasured_reason or evidence.failure("input", "this side") or rules.runs == 1:
        return False
    worst = assess(evidence, rules).checks[0]
    return _fails(worst.verdict, rules) and worst.metric not in _NOT_BY_KERNELS


def _fails(verdict: Verdict, rules: Rules) -> bool:
    return verdict == "over_budget" or (verdict == "regressed" and not rules.update)


def _next_compile(evidence: Evidence, rules: Rules) -> Need | None:
    if not rules.compile_time:
        return None
    storing = must_store(evidence, rules, assess(evidence, rules).times)
    if not wants_cold_compile(evidence, rules, storing=storing):
        return None
    paired = can_pair_compiles(evidence) and (bool(evidence.compile_pairs) or not storing)
    return Need(paired, 1, 1, cold_compile=True)


def _next_pair(evidence: Evidence) -> Need:
    number = limits.processes_for(len(evidence.pairs) + 1)
    return Need(True, number, number)


def _next_timing(evidence: Evidence, rules: Rules) -> Need | None:
    first_pair = _next_pair(evidence) if evidence.can_pair and not evidence.pairs else None
    if first_pair and evidence.old_side == "ref" and evidence.baseline is None:
        return first_pair._replace(count_only=not evidence.record.samples)  # it counts work too
    alone = evidence.record.samples
    if not alone or evidence.same_file:
        return None

    found = assess(evidence, rules)
    if first_pair and not (rules.update and is_outdated(evidence, rules)):
        # An accelerator's times are steady and its memory is scarce, so stored samples screen.
        screened = alone[0].device_us and found.times
        if not screened or any(one.open or one.verdict != "unchanged" for one in found.times):
            return first_pair
    worst = found.checks[0].verdict
    failed = _fails(worst, rules)
    unexplained = worst == "regressed" and len(evidence.pairs) == 1 and not evidence.old_record
    if unexplained and evidence.can_pair and not limits.is_last_look(evidence, rules):
        return _next_pair(evidence)  # the second pair also finds the old side's lines
    unsettled = any(
        one.open and (one.suspect or not failed) for one in found.checks if one.metric not in COUNTS
    )
    if unsettled and not limits.is_last_look(evidence, rules):
        if not evidence.pairs:
            return _further_process(evidence, limits.most_samples(evidence, rules))
        if evidence.can_pair:
            return _next_pair(evidence)
    wanted = rules.runs or limits.BASELINE_PROCESSES
    if not failed and len(alone) < wanted and must_store(evidence, rules, found.times):
        return _further_process(evidence, wanted)
    return None


def _further_process(evidence: Evidence, most: int) -> Need:
    number = len(evidence.record.samples)
    # A trace file may prove to be a fixed one, which no further process can confirm.
    likely = 1 if evidence.from_files else min(most - 1, limits.FEWEST_TO_CONFIRM)
    return Need(False, number, max(number, likely))
