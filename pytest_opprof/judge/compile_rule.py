"""Does it take longer to compile? Only a compilation with empty caches can say."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_opprof.judge import limits
from pytest_opprof.judge.estimators import Noise, Score, mean_of
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.result import Verdict
from pytest_opprof.judge.rule import classify, paying_for_looks
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.timing import CompileTime, median_compile
from pytest_opprof.model.units import format_change, format_us, plural

METRIC = "compile_us"
BUDGET = "budget_compile_us"
# Assumed: over twice a step's, since the sides cannot take turns. A wider spread overrides it.
_NOISE = Noise(prior=0.06, weight=5)
_MOST_PAIRS = 4  # each costs two compilations, and three narrow the interval to about 7%
_CONFIRMING = 1 + limits.FEWEST_TO_CONFIRM
_OTHER_DAY = 2  # a shared core can be this much slower than when the baseline was recorded
# Without empty caches a time includes whatever no earlier test has loaded, so it only gets a note.
_MANYFOLD, _LEAST_GROWTH_US = 3, 1_000_000


class Finding(NamedTuple):
    check: Check | None
    wants_more: bool = False


def measures_cold(evidence: Evidence, rules: Rules) -> bool:
    record = evidence.record
    return rules.compile_time and bool(record.samples) and record.work.compile_time is not None


def check_compile_time(evidence: Evidence, rules: Rules) -> list[Check]:
    return [finding.check for finding in _findings(evidence, rules) if finding.check]


def wants_cold_compile(evidence: Evidence, rules: Rules, *, storing: bool) -> bool:
    if not measures_cold(evidence, rules) or evidence.compile_failure:
        return False
    if storing and len(evidence.record.work.cold_compiles) < _most_processes(rules):
        return True
    return any(finding.wants_more for finding in _findings(evidence, rules))


def can_pair_compiles(evidence: Evidence) -> bool:
    """The old side must have compiled something too."""
    old = evidence.old_record or evidence.baseline
    return evidence.can_pair and old is not None and old.work.ran_compiled


def describe_compile(time: CompileTime) -> str:
    stages = {"Dynamo": time.dynamo_us, "AOTAutograd": time.aot_autograd_us}
    stages |= {"Inductor": time.inductor_us}
    parts = ", ".join(f"{stage} {format_us(us)}" for stage, us in stages.items() if us)
    return f"{format_us(time.total_us)} ({parts})" + f", {time.caches} caches" * bool(time.caches)


def notes_on_compile_time(evidence: Evidence, rules: Rules) -> list[str]:
    work, baseline = evidence.record.work, evidence.baseline
    asked = rules.compile_time or BUDGET in rules.budgets
    if (now := work.typical_compile) is None:
        return ["nothing that ran was compiled by torch.compile"] * (
            asked and not work.ran_compiled
        )
    notes = [f"compiling took {describe_compile(now)}"]
    if rules.compile_time and not evidence.record.samples:
        notes.append("not checked without timing: compile_time")
    was = baseline and baseline.work.compile_like(work)
    if was and (work.cold_compiles or _is_manyfold(now, was)):
        advice = "" if rules.compile_time else "; perf(compile_time=True) gates it"
        return [f"{notes[0]}; before, {describe_compile(was)}{advice}", *notes[1:]]
    return notes if asked else []


def _is_manyfold(now: CompileTime, was: CompileTime) -> bool:
    return now.total_us > max(_MANYFOLD * was.total_us, was.total_us + _LEAST_GROWTH_US)


def _findings(evidence: Evidence, rules: Rules) -> list[Finding]:
    findings = [_compare(evidence, rules)] if measures_cold(evidence, rules) else []
    if BUDGET in rules.budgets and evidence.record.samples:
        findings.append(_check_budget(evidence, rules, rules.budgets[BUDGET]))
    return findings


def _most_processes(rules: Rules) -> int:
    return rules.runs or _CONFIRMING


def _stored(evidence: Evidence) -> list[CompileTime]:
    return evidence.baseline.work.cold_compiles if evidence.baseline else []


def _not_measured(evidence: Evidence) -> str:
    why = evidence.compile_failure or "it needs a further process, and none could be used"
    return f"cold compile time was not measured: {why}"


def _compare(evidence: Evidence, rules: Rules) -> Finding:
    if evidence.same_code:
        return Finding(None)
    tolerance = rules.tolerances.get(METRIC, METRICS[METRIC].tolerance)
    cold = evidence.record.work.cold_compiles
    if not cold:
        is_due = evidence.baseline is not None and tolerance is not None
        check = Check("not_compared" if is_due else "unmeasured", METRIC, _not_measured(evidence))
        return Finding(check, wants_more=True)
    if tolerance is None or evidence.baseline is None:
        return Finding(None)
    if evidence.compile_pairs:
        return _compare_pairs(evidence, rules, tolerance)
    if stored := _stored(evidence):
        return _compare_stored(evidence, rules, median_compile(stored).total_us, tolerance)
    if not evidence.baseline.work.ran_compiled:
        return Finding(None)
    why = "the baseline has none from this machine, and its code was not compiled"
    why += '. Record a baseline here, or pass tolerance={"compile_us": None}'
    reason = f"compile time {format_us(median_compile(cold).total_us)} was not compared: {why}"
    return Finding(None if rules.update else Check("not_compared", METRIC, reason))


def _compare_pairs(evidence: Evidence, rules: Rules, tolerance: float) -> Finding:
    """As for a step's time: the first pair screens, and the further ones decide."""
    pairs, limit = evidence.compile_pairs, math.log1p(tolerance)
    scores = [Score(math.log(new.total_us / old.total_us)) for new, old in pairs[1:] or pairs]
    estimate = mean_of(scores, _NOISE)
    stopped = bool(evidence.compile_failure) or not can_pair_compiles(evidence)
    last = stopped or len(pairs) >= (rules.runs or _MOST_PAIRS)
    low, high = bounds = paying_for_looks(
        estimate, limit, limits.tail(rules, len(pairs), last=last)
    )
    verdict: Verdict = classify(bounds, limit)
    if len(pairs) < min(_CONFIRMING, rules.runs or _CONFIRMING):
        verdict = "unchanged" if high <= limit else "inconclusive"
    remark = f"; {plural(len(pairs), 'pair')} cannot tell whether that is within {tolerance:.0%}"
    if verdict != "inconclusive":
        remark = f", {limits.confirmation(len(pairs), 'pair', 'pairs')}" * (verdict != "unchanged")
    elif evidence.compile_failure:
        verdict, remark = "not_compared", f", unconfirmed: {evidence.compile_failure}"
    now, was = (format_us(median_compile(side).total_us) for side in zip(*pairs, strict=True))
    interval = f"{format_change(math.expm1(low))} to {format_change(math.expm1(high))}"
    check = Check(verdict, METRIC, f"cold compile time {now}, was {was}: {interval}{remark}")
    undecided = verdict == "inconclusive" or (verdict == "unchanged" and estimate.value < -limit)
    return Finding(check, wants_more=undecided and not last)


def _compare_stored(evidence: Evidence, rules: Rules, was_us: int, tolerance: float) -> Finding:
    """By the fastest, since other programs only ever add time."""
    cold = evidence.record.work.cold_compiles
    ratio = min(time.total_us for time in cold) / was_us
    now_us = median_compile(cold).total_us
    figures = f"cold compile time {format_us(now_us)}, was {format_us(was_us)}"
    figures += f": {format_change(now_us / was_us - 1)}"
    if ratio <= 1 + tolerance:
        return Finding(Check("unchanged", METRIC, figures))
    enough = len(cold) >= _most_processes(rules)
    if enough and ratio > max(_OTHER_DAY, 1 + tolerance):
        return Finding(Check("regressed", METRIC, f"{figures}, {limits.confirmation(len(cold))}"))
    why = evidence.compile_failure or "a stored time can only show a doubling"
    verdict: Verdict = "not_compared" if evidence.compile_failure else "inconclusive"
    return Finding(Check(verdict, METRIC, f"{figures}; {why}"), wants_more=not enough)


def _check_budget(evidence: Evidence, rules: Rules, limit_us: float) -> Finding:
    work = evidence.record.work
    if work.compile_time is None:
        reason = f"{BUDGET} is set, but torch has no record of the compilation"
        return Finding(
            Check("not_compared", METRIC, reason, of_budget=True) if work.ran_compiled else None
        )
    times, may_repeat = [work.compile_time], False
    if rules.compile_time:
        unchanged = _stored(evidence) if evidence.same_code else []
        times, may_repeat = work.cold_compiles or unchanged, bool(work.cold_compiles)
    if not times:
        reason = f"{BUDGET} is set, but {_not_measured(evidence)}"
        return Finding(Check("not_compared", METRIC, reason, of_budget=True), wants_more=True)
    if min(time.total_us for time in times) <= limit_us:
        return Finding(None)
    which = "cold compile time" if rules.compile_time else "compile time"
    reason = f"{which} {format_us(median_compile(times).total_us)}, budget {format_us(limit_us)}"
    wants_more = may_repeat and len(times) < _most_processes(rules)
    return Finding(Check("over_budget", METRIC, reason), wants_more)
