"""Chooses what a measurement is compared with: which baseline, and whether its code can run."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from pytest_opprof.baselines.folder import RECORD_AGAIN, Stored
from pytest_opprof.baselines.matching import Match, explain_missing, find_baselines
from pytest_opprof.judge.evidence import Evidence, Failure
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.work_gate import same_work
from pytest_opprof.model.record import Record, Slot
from pytest_opprof.oldcode.baseline_code import BaselineCode
from pytest_opprof.oldcode.installed import installed_version
from pytest_opprof.oldcode.packages import PackageError
from pytest_opprof.options import Settings
from pytest_opprof.record.devices import is_present
from pytest_opprof.replicas.sides import Sides
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.pending import PendingVerdict
from pytest_opprof.run.replies import describe_data_change, left_its_device


def attach_baseline(
    pending: PendingVerdict,
    stored: Mapping[str, Stored],
    machine: str,
    settings: Settings,
    baselines: Baselines,
    sides: Sides,
    names: Collection[str | None],
) -> None:
    """`names` are those of all the test's measurements."""
    evidence, record = pending.evidence, pending.evidence.record
    matches = find_baselines(record, stored, machine, named=settings.machine is not None)
    if error := _unreadable(stored, machine, settings, found=bool(matches)):
        evidence.failures.append(Failure("input", error, fails=True))
        evidence.has_other_baseline = True
        return
    records = [record for file in stored.values() for record in file.records]
    namesakes = [one for one in records if record.name in (one.name, None)]
    if evidence.unmeasured_reason:  # then its device and threads are not known for sure
        evidence.has_other_baseline = bool(namesakes)
        return
    if not settings.update and (device := _abandoned_device(pending, namesakes, matches)):
        evidence.has_other_baseline, evidence.missing = True, left_its_device(device)
        return
    other_kind = [old for old in namesakes if old.conditions.no_data != record.conditions.no_data]
    if other_kind and not (matches or settings.update):
        evidence.has_other_baseline = True
        evidence.missing = f"{describe_data_change(record)}. If that is intended, {RECORD_AGAIN}"
        return
    dropped = [
        one for one in records if one.name not in names and one.conditions == record.conditions
    ]
    if dropped and not (matches or settings.update):
        was = "an unnamed one" if dropped[0].name is None else repr(dropped[0].name)
        evidence.has_other_baseline = True
        evidence.missing = (
            f"this measurement has no baseline, and the test no longer takes {was}, which has. "
            f"Give it that name again, or {RECORD_AGAIN}"
        )
        return
    if settings.update:  # with the record that it would replace, or else the one that gates today
        matches = [match for match in matches if match.record.conditions == record.conditions]
        evidence.replaces_another_machines = all(match.folder != machine for match in matches)
    if not matches:
        evidence.missing = (
            "no baseline yet" if settings.update else explain_missing(record, stored, machine)
        )
        return

    @functools.cache
    def code_in(folder: str, slot: Slot) -> BaselineCode:
        return baselines.code(folder, evidence.test, slot)

    def code_of(match: Match) -> BaselineCode:
        return code_in(match.folder, match.record.slot)

    def newest(match: Match) -> tuple[float, bool]:
        return code_of(match).changed_at_s, bool(match.record.samples)

    match = max(matches, key=newest) if matches[1:] else matches[0]
    baseline = match.record
    pending.find_commit = lambda: code_of(match).commit
    if not (match.same_machine and record.samples):
        work = baseline.work if match.same_machine else baseline.work.without_times()
        baseline = replace(baseline, work=work, samples=[])
    evidence.baseline = baseline
    versions = {name: installed_version(name) for name in baseline.environment.packages}
    now = replace(record.environment, packages=versions)
    evidence.software_changes = now.software_changes(baseline.environment)
    other_hardware = bool(now.hardware_changes(baseline.environment)) and (
        evidence.replaces_another_machines or not settings.update
    )
    if not record.samples and not (other_hardware and not same_work(baseline.work, record.work)):
        return
    code, upgrades = code_of(match), now.package_changes(baseline.environment)
    evidence.old_work_differs = not record.samples  # which no pair will find out
    evidence.commit_was_edited = bool(code.edited)
    is_edited = code.edited and not code.side.snapshot
    evidence.only_hardware_differs = other_hardware and not (upgrades or is_edited)
    # A trace file's times do not come from the code, so running the old code says nothing.
    evidence.same_code = code.same and not upgrades and not evidence.from_files
    evidence.same_files, evidence.upgrades = code.same and not evidence.from_files, upgrades
    if settings.stored_only or evidence.from_files or pending.rules.runs == 1:
        return
    restores = bool(upgrades) and settings.restore_packages and not settings.update
    if code.same and not restores:
        return
    side = code.side
    if restores:
        side = replace(side, packages=tuple(sorted(_old_versions(evidence).items())))
    if code.test and code.test != evidence.test:
        pending.old_test, side = (
            code.test,
            replace(side, test_files=(code.test.partition("::")[0],)),
        )
    if code.unavailable:
        evidence.no_source = code.unavailable
    elif isinstance(restored := sides.install(side), PackageError):
        evidence.failures.append(Failure("input", f"the baseline's {restored}", fails=True))
    else:
        evidence.old_side, evidence.baseline_commit = "source", code.commit
        pending.old_side, evidence.old_code_is_exact = side, code.exact
        evidence.upgrades = [] if restores else upgrades
        if is_edited:
            evidence.notes.append(
                f"{code.edited} was edited between the update and its commit, and the time of "
                f"that edit was never compared; to be rid of this note, {RECORD_AGAIN}"
            )


def _abandoned_device(
    pending: PendingVerdict, namesakes: list[Record], matches: list[Match]
) -> str | None:
    record = pending.evidence.record
    if not pending.measured.fell_to_cpu or any(match.same_machine for match in matches):
        return None
    devices = {
        namesake.conditions.device for namesake in namesakes if namesake.name == record.name
    } - {"cpu"}
    return next(filter(is_present, sorted(devices)), None)


def advise_on_upgrade(
    result: Result, evidence: Evidence, settings: Settings, test_argument: str
) -> list[str]:
    """The command that times an upgrade, where it has failed a test or could not be timed."""
    suspected = result.verdict == "regressed" and result.fails and result.compared_with == "samples"
    has_stored_time = bool(evidence.baseline and evidence.baseline.samples)
    untimed = bool(evidence.record.samples) and not (has_stored_time or result.fails)
    if not (evidence.upgrades and (suspected or untimed or evidence.no_source)) or settings.update:
        return []
    flags = [flag for flag in settings.update_flags if flag != "--opprof-stored-only"]
    command = shlex.join(["pytest", "--opprof-restore-packages", *flags, test_argument])
    old = ", ".join(f"{name} {version}" for name, version in _old_versions(evidence).items())
    if untimed:
        return [f"the upgrade from {old} was not timed; to time it: {command}"]
    return [f"to run {old} in turns with what you have: {command}"]


def _old_versions(evidence: Evidence) -> dict[str, str]:
    """Those of the baseline's packages that have another version now."""
    assert evidence.baseline is not None
    was, torch_version = evidence.baseline.environment, evidence.record.environment.torch
    changed = {name: one for name, one in was.packages.items() if one != installed_version(name)}
    return changed | ({} if was.torch == torch_version else {"torch": was.torch})


def _unreadable(
    stored: Mapping[str, Stored], machine: str, settings: Settings, *, found: bool
) -> str | None:
    """Why a file that this measurement depends on cannot be used."""
    own = stored.get(machine, Stored())
    if settings.update:
        return None if own.replaceable else own.error
    if own.error or found or settings.machine:
        return own.error
    return next((file.error for file in stored.values() if file.error), None)
