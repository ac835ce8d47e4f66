"""Which sample to take next, if any. Nothing else decides when sampling ends."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.judge import limits
from pytest_opprof.judge.checks import Assessment, assess, is_outdated, must_store, time_tolerance
from pytest_opprof.judge.compile_rule import can_pair_compiles, wants_cold_compile
from pytest_opprof.judge.estimators import ratio_score
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.paired_rule import has_enough_turns
from pytest_opprof.judge.parts import FIRST_CALL, gates_first_call
from pytest_opprof.judge.recounts import FEWEST_RECOUNTS
from pytest_opprof.judge.result import Verdict
from pytest_opprof.judge.work_gate import same_work
from pytest_opprof.model.metrics import COUNTS

_NOT_BY_KERNELS = ("graph_nodes", "recompiles", "compile_us", "first_call_us")
_USUAL_TOLERANCE = 0.1  # sets the turns for a time that is only reported
_PAIRS_OF_ONE_ROOT = 4  # for a test that looks unchanged; a second root has to import torch


class Take(Enum):
    PAIR = auto()
    ALONE = auto()  # this side's time, in a further process
    RECOUNT = auto()
    OLD_COUNT = auto()
    COLD_START = auto()  # a pair of fresh processes, for the first call
    COLD_COMPILE = auto()
    COLD_COMPILE_PAIR = auto()


class Need(NamedTuple):
    take: Take
    number: int = 1  # which further process, or which pair
    root: int = 0  # a failure is confirmed under a second one
    counts: bool = False  # a pair also counts the schedule's work
    lines: bool = False  # or all work, with its lines


#: Whether a pair has had enough turns, by their log ratios and the slower side's seconds.
TurnRule = Callable[[Sequence[float], float], bool]


def turn_rule(evidence: Evidence, rules: Rules) -> TurnRule:
    tolerance = time_tolerance(evidence, rules, "time_us") or _USUAL_TOLERANCE
    earlier = [ratio_score(pair, "wall_us") for pair in evidence.pairs]
    return functools.partial(has_enough_turns, math.log1p(tolerance), earlier)


def next_sample(evidence: Evidence, rules: Rules) -> Need | None:
    if evidence.failure("input", "this side"):
        return None
    if evidence.unmeasured_reason:  # which passes only if the other side lacks the test
        ask = evidence.old_side == "ref" and evidence.can_pair and not evidence.excused
        return Need(Take.OLD_COUNT) if ask and not evidence.old_record else None
    if evidence.old_side == "ref" and evidence.can_pair and evidence.baseline is None:
        timed = evidence.record.samples and not evidence.pairs
        return Need(Take.PAIR, lines=True) if timed else Need(Take.OLD_COUNT)
    found = assess(evidence, rules)
    needs = (_next_timing, _next_count, _next_cold_start, _next_compile)
    return next(filter(None, (need(evidence, rules, found) for need in needs)), None)


def lines_would_explain(evidence: Evidence, rules: Rules) -> bool:
    """Whether the test fails for something that a fused kernel may be behind."""
    if evidence.unmeasured_reason or evidence.failure("input", "this side") or rules.runs == 1:
        return False
    worst = assess(evidence, rules).checks[0]
    return _fails(worst.verdict, rules) and worst.metric not in _NOT_BY_KERNELS


def _fails(verdict: Verdict, rules: Rules) -> bool:
    return verdict == "over_budget" or (verdict == "regressed" and not rules.update)


def _next_timing(evidence: Evidence, rules: Rules, found: Assessment) -> Need | None:
    alone = evidence.record.samples
    if not alone or evidence.same_file:
        return None
    worst = found.checks[0].verdict
    # An update that will store anyway takes no pair, unless nothing else can say what it accepts.
    will_store = rules.update and is_outdated(evidence, rules)
    needless = will_store and not evidence.replaces_another_machines
    if evidence.can_pair and not evidence.pairs and not needless:
        return Need(Take.PAIR, counts=_doubts_old_work(evidence))

    failed = _fails(worst, rules)
    unexplained = worst == "regressed" and len(evidence.pairs) == 1 and not evidence.old_record
    unsettled = any(
        check.open and (check.suspect or not failed)
        for check in found.checks
        if check.metric not in (*COUNTS, FIRST_CALL)
    )
    if found.times and not found.times[0].paired:
        evidence = replace(evidence, pairs=[])
    if (unsettled or unexplained) and not limits.is_last_look(evidence, rules):
        if not evidence.pairs:  # the samples of an update share a root, since they confirm nothing
            return Need(Take.ALONE, len(alone), root=0 if rules.update else (len(alone) - 1) % 2)
        if evidence.can_pair:
            return _further_pair(evidence, found)
    wanted = rules.runs or limits.BASELINE_PROCESSES
    if len(alone) < evidence.wanted_samples:
        return Need(Take.ALONE, len(alone), root=len(alone) % 2)
    if not failed and len(alone) < wanted and must_store(evidence, rules, found.times):
        return Need(Take.ALONE, len(alone))
    return None


def _doubts_old_work(evidence: Evidence) -> bool:
    """Whether the old side may do other work than the baseline holds."""
    baseline = evidence.baseline
    as_stored = baseline and same_work(baseline.work, evidence.record.work)
    return not (evidence.old_code_is_exact and as_stored)


def _further_pair(evidence: Evidence, found: Assessment) -> Need:
    taken = len(evidence.pairs)
    suspect = found.checks[0].verdict == "regressed" or any(t.is_suspect for t in found.times)
    roots = [pair.root for pair in evidence.pairs[1:]]
    alternates = suspect or taken >= _PAIRS_OF_ONE_ROOT
    root = min((0, 1), key=roots.count) if alternates else 0
    return Need(Take.PAIR, taken + 1, root, lines=suspect and not evidence.old_record)


def _next_count(evidence: Evidence, rules: Rules, found: Assessment) -> Need | None:
    counts = [check for check in found.checks if check.metric in COUNTS]
    differs = evidence.old_work_differs or any(check.verdict != "over_budget" for check in counts)
    if differs and evidence.only_hardware_differs and evidence.can_pair and not evidence.old_record:
        return Need(Take.OLD_COUNT)
    settled = any(_fails(check.verdict, rules) and not check.open for check in counts)
    if settled or not any(check.open for check in counts):
        return None
    root = len(evidence.recounts) % FEWEST_RECOUNTS
    return Need(Take.RECOUNT, root=root)


def _next_cold_start(evidence: Evidence, rules: Rules, found: Assessment) -> Need | None:
    if not (gates_first_call(evidence, rules) and evidence.pairs and evidence.can_pair):
        return None
    taken = len(evidence.cold_starts)
    is_open = any(time.open for time in found.times if time.metric == FIRST_CALL)
    if evidence.cold_start_failure or (taken and not is_open):
        return None
    return Need(Take.COLD_START, taken + 1, root=taken % 2)


def _next_compile(evidence: Evidence, rules: Rules, found: Assessment) -> Need | None:
    if not rules.compile_time:
        return None
    storing = must_store(evidence, rules, found.times)
    if not wants_cold_compile(evidence, rules, storing=storing):
        return None
    paired = can_pair_compiles(evidence) and (bool(evidence.compile_pairs) or not storing)
    return Need(Take.COLD_COMPILE_PAIR if paired else Take.COLD_COMPILE)
