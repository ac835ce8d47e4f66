"""Whose fault is it? A pull request does not fail for what its base branch has done."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from pytest_opprof.judge.checks import assess, time_tolerance
from pytest_opprof.judge.evidence import Evidence
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.oldcode.baseline_code import BaselineCode
from pytest_opprof.oldcode.side import Side
from pytest_opprof.run.pending import PendingVerdict, open_verdict
from pytest_opprof.run.sampling import Sampler

_FINE = ("unchanged", "improved")


def weigh_base(
    pending: PendingVerdict,
    decision: Decision,
    find_base: Callable[[str | None], BaselineCode | None],
    sampler: Sampler,
) -> Decision:
    """`find_base` takes the baseline's commit."""
    result, evidence = decision.result, pending.evidence
    if pending.rules.update or evidence.old_side == "ref" or evidence.from_files:
        return decision
    if (
        evidence.unmeasured_reason
        or evidence.failure("input", "this side")
        or not evidence.baseline
    ):
        return decision
    checks = assess(evidence, pending.rules).checks
    failing = [check for check in checks if check.verdict in ("over_budget", "not_compared")]
    regressed = result.verdict == "regressed" and not failing
    # Such as after a change to native code on the base, with no command to build the old code.
    old_code_lost = evidence.no_source and not result.regressed and result.verdict != "over_budget"
    if not (regressed or old_code_lost) or (base := find_base(pending.find_commit())) is None:
        return decision
    if base.unavailable:
        result.notes.append(f"the base could not be judged: {base.unavailable}")
    elif regressed:
        result.base_commit = base.commit if _is_at_fault(base, pending, decision, sampler) else None
        result.fails = result.base_commit is None
    elif all(check.about_time for check in failing):
        return _by_base_instead(base, pending, decision, sampler)
    return decision


def _is_at_fault(
    base: BaselineCode, pending: PendingVerdict, decision: Decision, sampler: Sampler
) -> bool:
    if base.same:
        return True
    notes, name = decision.result.notes, f"the base, {(base.commit or '')[:10]}"
    change = _against(base.side, pending, sampler)
    own = change.decide().result
    if own.verdict not in _FINE or change.old_measured is None:
        notes.append(f"against {name}: {own.verdict}: {own.reason}")
        return False

    # Small steps add up: the base must be past the tolerance by itself.
    before, measured = pending.evidence, change.old_measured
    earlier = open_verdict(before.test, replace(measured, rules=change.rules), pending.rules)
    earlier.old_side, earlier.old_test = pending.old_side, pending.old_test
    if base.differs_in_setup:
        # The base has run with this change's packages and settings, which may be the cause. So
        # it is held to the old code as that runs now, and to no stored figure.
        earlier.evidence.old_side = "ref"
        earlier.old_side = pending.old_side or Side(commit=pending.find_commit())
    else:
        earlier.evidence = _afresh(before, earlier.evidence)
    launch = sampler.launch(base.side)
    measurements = [earlier if other is pending else other for other in sampler.measurements]
    dataclasses.replace(
        sampler, measurements=measurements, alone=launch, this_side=launch
    ).gather_evidence(only=earlier)
    found = assess(earlier.evidence, earlier.rules)
    past = {check.metric for check in found.checks if check.verdict == "regressed"}
    past |= {time.metric for time in found.times if time.is_suspect and time.change > 0}
    if past.issuperset(decision.result.regressed):
        return True
    if base.differs_in_setup:
        notes.append(
            f"the code of {name}, has not regressed; this change edits {base.differs_in_setup}"
        )
    else:
        notes.append(f"{name}, was within the tolerance, and this change takes it past")
    return False


def _by_base_instead(
    base: BaselineCode, pending: PendingVerdict, decision: Decision, sampler: Sampler
) -> Decision:
    if base.same:
        return decision
    change = _against(base.side, pending, sampler)
    instead = change.decide()
    if instead.result.change is None:
        decision.result.notes.append(f"the base could not be judged: {instead.result.reason}")
        return decision
    pending.old_measured = change.old_measured
    result = instead.result
    result.compared_with, result.baseline_commit = "source", base.commit
    result.no_source = pending.evidence.no_source
    result.notes.append("time is compared with the base, since the old code cannot run")
    return instead


def _against(side: Side, pending: PendingVerdict, sampler: Sampler) -> PendingVerdict:
    """A paired run, but with the tolerance that holds against a baseline."""
    times = {
        metric: time_tolerance(pending.evidence, pending.rules, metric)
        for metric in ("time_us", "wall_us")
    }
    rules = replace(pending.rules, tolerances=times | pending.rules.tolerances, budgets={})
    change = open_verdict(pending.evidence.test, replace(pending.measured, rules=rules), rules)
    change.evidence.old_side, change.old_side = "ref", side
    measurements = [change if other is pending else other for other in sampler.measurements]
    dataclasses.replace(sampler, measurements=measurements).gather_evidence(only=change)
    return change


def _afresh(like: Evidence, own: Evidence) -> Evidence:
    """The base's own measurement, with the baseline that `like` was held to."""
    return replace(
        own,
        baseline=like.baseline,
        old_side=None if like.no_source else like.old_side,
        old_code_is_exact=like.old_code_is_exact,
        only_hardware_differs=like.only_hardware_differs,
        upgrades=like.upgrades,
    )
