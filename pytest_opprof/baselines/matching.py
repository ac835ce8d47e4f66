"""Finds the stored records that a measurement can be compared with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.baselines.folder import RECORD_AGAIN, WORK_ONLY_FOLDER, Stored
from pytest_opprof.baselines.machine import is_folder_of
from pytest_opprof.model.record import Record


class Match(NamedTuple):
    folder: str
    record: Record
    same_machine: bool = False  # so that its times mean something here


def find_baselines(
    current: Record, stored: Mapping[str, Stored], machine: str, *, named: bool
) -> list[Match]:
    """This machine's own record if it has one, or else all that could stand in for it.

    A machine that the user has `named` reads no other machine's folder.
    """
    here = current.environment
    matches = [
        Match(
            folder,
            record,
            (folder == machine or is_folder_of(folder, here))
            and not here.hardware_changes(record.environment),
        )
        for folder in ([machine, WORK_ONLY_FOLDER] if named else stored)
        for record in stored.get(folder, Stored()).records
        if is_comparable(record, current)
    ]
    own = [match for match in matches if match.folder == machine]
    exact = [match for match in own if match.record.slot == current.slot]
    return exact or own[:1] or [match for match in matches if match.same_machine] or matches


def explain_missing(current: Record, stored: Mapping[str, Stored], machine: str) -> str:
    """Why `find_baselines` found nothing."""
    namesakes = [
        Match(folder, record)
        for folder, file in stored.items()
        for record in file.records
        if record.name == current.name
    ]
    if usable := [folder for folder, record, _ in namesakes if is_comparable(record, current)]:
        return f"no baseline in {machine}; pass --opprof-machine={usable[0]}, or {RECORD_AGAIN}"
    if namesakes:
        have = " and ".join(sorted({f"({record.conditions})" for _, record, _ in namesakes}))
        return f"no baseline for ({current.conditions}), only for {have}; {RECORD_AGAIN}"
    return f"no baseline in {machine}; {RECORD_AGAIN}"


def is_comparable(record: Record, current: Record) -> bool:
    theirs, ours = record.conditions, current.conditions
    # Without timing, a thread count that was left alone is not written down.
    if any(conditions.work_only and conditions.threads is None for conditions in (theirs, ours)):
        theirs = replace(theirs, threads=ours.threads)
    return record.name == current.name and replace(theirs, work_only=ours.work_only) == ours


def _mode(record: Record) -> tuple[str, bool, int]:
    return record.conditions.device, record.conditions.work_only, record.conditions.ranks


def merge(
    old: Sequence[Record], fresh: Sequence[Record], measured: Sequence[Record]
) -> list[Record]:
    """A file's records after an update that replaces those in `fresh`.

    The others stay, except that names missing from a complete list of the `measured` are pruned.
    """
    names = {record.name for record in measured}
    modes = set(map(_mode, measured))
    kept = [
        record
        for record in old
        if not any(record.slot == new.slot for new in fresh)
        and (record.name in names or _mode(record) not in modes)
    ]
    return sorted([*kept, *fresh], key=lambda record: (record.name or "", str(record.conditions)))
