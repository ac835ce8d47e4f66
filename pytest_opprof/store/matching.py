"""Finds the stored record that a measurement can be compared with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pytest_opprof.model.record import Record
from pytest_opprof.store.folder import WORK_ONLY_FOLDER, Stored

_WAYS_OUT = "record one with --opprof-update"
_WAYS_OUT_ELSEWHERE = (
    "times do not carry over: record one here with --opprof-update, or use --opprof-against or "
    "--opprof-work-only"
)


def _same_slot(one: Record, other: Record) -> bool:
    return (one.name, one.conditions) == (other.name, other.conditions)


def find_baseline(
    current: Record, stored: Mapping[str, Stored], machine: str, *, exact: bool
) -> tuple[Record | None, str | None]:
    """The baseline, if any, and what is missing, if anything.

    Unless `exact`, a record that serves for work alone stands in for a missing one.
    """
    own = stored.get(machine, Stored()).records
    match = next((record for record in own if _same_slot(record, current)), None)
    if match is not None:
        changes = current.environment.differences(match.environment, hardware=True)
        if current.conditions.work_only or not changes:
            return match, None
        missing = f"the baseline is from other hardware ({'; '.join(changes)}); "
        return replace(match, samples=[]), missing + _WAYS_OUT_ELSEWHERE
    stand_in = None if exact else _stand_in(current, stored, machine)
    if stand_in is not None and current.conditions.work_only:
        return stand_in, None
    return stand_in, _explain_missing(current, stored, machine)


def _stand_in(current: Record, stored: Mapping[str, Stored], machine: str) -> Record | None:
    wanted = current.conditions
    for folder in stored if wanted.work_only else (machine, WORK_ONLY_FOLDER):
        for record in stored.get(folder, Stored()).records:
            if (
                record.name == current.name
                and replace(record.conditions, work_only=wanted.work_only) == wanted
                and record.environment.torch == current.environment.torch
            ):
                return replace(record, samples=[])
    return None


def _explain_missing(current: Record, stored: Mapping[str, Stored], machine: str) -> str:
    def namesakes(folder: str) -> list[Record]:
        return [
            record
            for record in stored.get(folder, Stored()).records
            if record.name == current.name
            and record.conditions.work_only == current.conditions.work_only
        ]

    if others := namesakes(machine):
        have = " and ".join(f"({record.conditions})" for record in others)
        return f"no baseline for ({current.conditions}), only for {have}; {_WAYS_OUT}"
    elsewhere = [
        (
            current.environment.differences(record.environment, hardware=True)
            + current.environment.differences(record.environment, hardware=False),
            folder,
        )
        for folder in stored
        for record in namesakes(folder)
    ]
    if not elsewhere:
        return f"no baseline in {machine}; {_WAYS_OUT}"
    changes, folder = min(elsewhere, key=lambda pair: len(pair[0]))
    if not changes:
        return f"no baseline in {machine}; pass --opprof-machine={folder}, or {_WAYS_OUT}"
    return (
        f"no baseline in {machine}, only in {folder} ({'; '.join(changes)}); {_WAYS_OUT_ELSEWHERE}"
    )


def merge(
    old: Sequence[Record], fresh: Sequence[Record], measured: Sequence[Record]
) -> list[Record]:
    """A file's records after an update that replaces those in `fresh`.

    The others stay, except that names missing from a complete list of the `measured` are pruned.
    """
    names = {record.name for record in measured}
    modes = {(record.conditions.device, record.conditions.work_only) for record in measured}
    kept = [
        record
        for record in old
        if not any(_same_slot(record, new) for new in fresh)
        and (
            record.name in names
            or (record.conditions.device, record.conditions.work_only) not in modes
        )
    ]
    return sorted([*kept, *fresh], key=lambda record: (record.name or "", str(record.conditions)))
