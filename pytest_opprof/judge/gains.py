"""Is a gain real? Work that has only moved out of sight looks like one."""

from __future__ import annotations

from dataclasses import replace

from pytest_opprof.judge.comparison import Comparison
from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.limits import FEWEST_TO_CONFIRM
from pytest_opprof.judge.work_gate import has_shrunk
from pytest_opprof.model.work import Work

_CURE = "Make the step wait for them, and update the baseline if the change is intended"


def without_false_gains(evidence: Evidence, times: list[Comparison]) -> list[Comparison]:
    work = evidence.record.work
    old = evidence.baseline and evidence.baseline.work
    moved = (work.unseen and not (old and old.unseen)) or (
        work.unawaited and not (old and old.unawaited)
    )
    mean = next((one for one in times if one.metric == "mean_us"), None)

    def doubted(one: Comparison) -> Comparison:
        if moved or check_moved_work(evidence, time_compared=True):
            remark = (
                f"; that is no gain if {work.unseen or 'other threads'} now do the work. {_CURE}"
            )
            return replace(one, verdict="not_compared", remark=remark, open=False)
        if work.may_be_truncated:
            remark = "; that is no gain if the file is truncated"
            return replace(one, verdict="not_compared", remark=remark, open=False)
        if mean and mean.verdict != "improved":
            return replace(one, verdict="unchanged", remark="; the mean time has not improved")
        return one

    return [doubted(one) if one.verdict == "improved" else one for one in times]


def check_moved_work(evidence: Evidence, *, time_compared: bool) -> list[Check]:
    work, baseline = evidence.record.work, evidence.baseline
    # Where one side's other threads were not counted, neither side's are compared.
    uncompared = baseline and work.in_threads and baseline.work.in_threads is None
    # Time shows what workers have taken over, if the step has always had to wait for them.
    unseen = work.unseen and not (time_compared and baseline and baseline.work.unseen)
    if not (baseline and (unseen or uncompared) and has_shrunk(baseline.work, work)):
        return []
    reason = f"counted work vanished while {work.unseen or 'other threads'} ran, who may now do it"
    return [Check("not_compared", None, f"{reason}. {_CURE}")]


def check_vanished_work(old: Work, new: Work, rules: Rules) -> list[Check]:
    """However a result is wrapped, a step that has put all its work off calls no operator."""
    before, now = (work.counts.get("kernel_count") for work in (old, new))
    if (
        not (before and now and before.low and not now.high)
        or rules.tolerances.get("flops", 0) is None
    ):
        return []
    reason = (
        "the step no longer calls any operator, so it may now return something lazy or cached. "
        "Make it do the work, or update the baseline if that is intended"
    )
    return [Check("not_compared", None, reason)]


def has_confirmed_gain(evidence: Evidence, times: list[Comparison]) -> bool:
    # A fixed trace file has no second process, but a device's times are steady.
    steady = evidence.same_file and bool(evidence.record.samples[0].device_us)
    confirmed = steady or len(evidence.pairs or evidence.record.samples) > FEWEST_TO_CONFIRM
    return confirmed and any(one.verdict == "improved" for one in times)
