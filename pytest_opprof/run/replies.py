"""Turns what replicas answer into a sample, or into a failure that says whose it is."""

from __future__ import annotations

import re

from msgspec.structs import replace

from pytest_opprof.baselines.folder import RECORD_AGAIN
from pytest_opprof.judge.evidence import Evidence, Failure, Sample
from pytest_opprof.judge.work_gate import find_mismatch, hardware_could_explain
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import Pair
from pytest_opprof.oldcode.checkout import SHARING_ADVICE, describe_miss
from pytest_opprof.oldcode.native import HOW_TO_BUILD
from pytest_opprof.oldcode.side import Side
from pytest_opprof.record.plan import Pass
from pytest_opprof.replicas.protocol import Done, Run
from pytest_opprof.run.measured import Measured
from pytest_opprof.run.pending import PendingVerdict

_DEVICE_TAKEN = re.compile("busy or unavailable|DevicesUnavailable")  # CUDA's text, and its name


def from_this_side(pending: PendingVerdict, done: Done) -> Sample:
    measured, reason = find_measured(pending, done)
    if measured is None and _DEVICE_TAKEN.search(f"{done.lost} {reason}"):
        reason = "the device is in exclusive mode, which allows no second process"
        return Sample(failure=Failure("this side", reason, no_second_process=True))
    if measured is None and done.out_of_memory:
        reason = (
            "the device has no room for a further process. Make the model in a fixture or in the "
            "test, where it can be released, and not when its module is imported"
        )
        return Sample(failure=Failure("this side", reason, no_second_process=True))
    if measured is None:
        reason = done.lost or f"in a replica {reason}"
        return Sample(failure=Failure("this side", f"{reason}. perf(runs=1) does without replicas"))
    (timing,) = measured.record.samples
    pending.measured.warm_steps = _fewest(pending.measured.warm_steps, measured.warm_steps)
    if measured.from_file and measured.record.samples == pending.measured.record.samples:
        return Sample(alone=timing, same_file=True)
    speedup = Pair(timing, measured.reference) if measured.reference else None
    return Sample(alone=timing, speedup=speedup)


def from_old_side(
    pending: PendingVerdict, done: Done, run: Run, *, work_varies: bool = False
) -> Sample:
    evidence = pending.evidence
    is_ref, first = evidence.old_side == "ref", not evidence.pairs
    if done.leak:
        reason = (
            f"the old code imported {done.leak} from this checkout, so the code would be compared "
            "with itself. Remove the absolute path that leads there, or give it its own "
            "environment with --opprof-against-python"
        )
        return Sample(failure=Failure("input" if is_ref else "old side", reason, fails=is_ref))
    if done.stale_build:
        cure = _how_to_build(pending.old_side)
        reason = f"the old code used {done.stale_build}, which was built from other native source"
        return Sample(failure=Failure("old side", f"{reason}. {cure}"))
    if done.missed:
        return Sample(failure=Failure("old side", f"the old code {describe_miss(done.missed)}"))
    if is_ref and first and (done.absent or not (done.measured or done.failure or done.lost)):
        return Sample(
            missing=f"the old code has no such {'test' if done.absent else 'measurement'}"
        )
    measured, reason = find_measured(pending, done)
    if measured is None:
        reason = f"in the old code {done.lost or reason}"
        if "No such file" in reason or "FileNotFoundError" in reason:
            reason += f". It has only the project's folder, less its large files. {SHARING_ADVICE}"
        return Sample(failure=Failure("old side", reason))
    if pending.measured.fell_to_cpu and (device := measured.record.conditions.device) != "cpu":
        return Sample(failure=Failure("input", left_its_device(device), fails=True))
    if measured.record.conditions.no_data != evidence.record.conditions.no_data:
        return Sample(failure=Failure("old side", describe_data_change(evidence.record)))
    # Other packages may well make the same code do other work.
    is_first_count = pending.old_measured is None and not evidence.upgrades
    mismatch = _other_work(evidence, measured) if is_first_count else None
    stored = evidence.baseline.work if evidence.baseline else measured.record.work
    is_hardware = evidence.only_hardware_differs and hardware_could_explain(
        stored, measured.record.work
    )
    if mismatch and not (is_hardware or work_varies):
        return Sample(failure=Failure("old side", mismatch))
    pending.old_warm_steps = _fewest(pending.old_warm_steps, measured.warm_steps)
    if Pass.COUNTS in run.passes:
        pending.old_measured = measured
    record = measured.record
    counted = replace(record, samples=[]) if Pass.LINES in run.passes else None
    return Sample(
        alone=next(iter(record.samples), None), old_record=counted, old_work_differs=bool(mismatch)
    )


def from_both_sides(pending: PendingVerdict, this: Done, old: Done, run: Run, root: int) -> Sample:
    again = find_measured(pending, this)[0]
    varies = bool(again and find_mismatch(pending.evidence.record.work, again.record.work))
    ours, theirs = (
        from_this_side(pending, this),
        from_old_side(pending, old, run, work_varies=varies),
    )
    if ours.alone and theirs.alone:
        pair = Pair(ours.alone, theirs.alone, root, this.pid, max(this.took_s, old.took_s))
        return replace(
            ours,
            alone=None,
            pair=pair,
            old_record=theirs.old_record,
            old_work_differs=theirs.old_work_differs,
        )
    # If this side lacks the test too, the other side's lack of it does not make it new.
    if ours.failure and (ours.failure.no_second_process or this.absent):
        return ours
    if this.crashed and not (old.lost or old.failure):
        reason = f"{this.lost} on this side, and not with the old code"
        return Sample(failure=Failure("this side", reason, fails=True))
    if ours.failure and theirs.alone and pending.old_measured and not pending.evidence.pairs:
        return replace(ours, old_record=pending.old_measured.record)
    # A side that was left without turns has no time either, which is not its fault.
    ours_failed_first = (this.lost or this.failure) and not (old.lost or old.failure or old.leak)
    return ours if theirs.alone or (ours_failed_first and not theirs.missing) else theirs


def _how_to_build(side: Side | None) -> str:
    if side and side.python:
        return "Drop --opprof-against, so that the other interpreter runs the build that it has"
    return "Build it in that folder" if side and side.folder else HOW_TO_BUILD


def _fewest(*warm_steps: int | None) -> int | None:
    """A process that profiled its first steps cannot tell how early they became steady."""
    return min(filter(None, warm_steps), default=None)


def _other_work(evidence: Evidence, old: Measured) -> str | None:
    """Code that changed between an update and its commit is not the baseline's."""
    if not (evidence.baseline and (how := find_mismatch(evidence.baseline.work, old.record.work))):
        return None
    where = f"commit {evidence.baseline_commit[:10]}" if evidence.baseline_commit else "its copy"
    return (
        f"{where} does not do the work that the baseline holds ({how}). Commit baselines with the "
        f"code that they measured, or {RECORD_AGAIN}"
    )


def find_measured(pending: PendingVerdict, done: Done) -> tuple[Measured | None, str]:
    """The measurement, or why there is none."""
    if done.failure or done.lost:
        return None, f"the test {done.failure}"
    name = pending.measured.record.name
    measured = next((found for found in done.measured if found.record.name == name), None)
    if measured is None:
        return None, "the test did not reach this measurement"
    reason = measured.input_error or measured.unmeasured_reason
    return (None, f"there is no figure: {reason}") if reason else (measured, "")


def left_its_device(device: str) -> str:
    return (
        f"the step used to run on {device}, which is here, and now runs on the CPU. If that is "
        'intended, say so with perf(device="cpu")'
    )


def describe_data_change(record: Record) -> str:
    if record.conditions.no_data:
        return "the step used to run on real tensors, and now its tensors hold no data"
    return "the step used to run on tensors without data, and now runs on real ones"
