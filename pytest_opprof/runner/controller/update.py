"""Writes what one test measured under --opprof-update into its baseline files."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_opprof.judge.work_gate import same_work
from pytest_opprof.model.record import Record
from pytest_opprof.runner.outcome import Outcome
from pytest_opprof.store.folder import WORK_ONLY_FOLDER, Store, Stored
from pytest_opprof.store.matching import is_comparable, merge
from pytest_opprof.store.reduction import as_work_only, for_baseline


def update_baselines(store: Store, outcome: Outcome, code: str | None, *, prune: bool) -> None:
    """`code` is the digest of the project's files. With `prune`, measurements that are gone go."""
    entries = outcome.entries
    measured = [
        replace(entry.record, code=code) for entry in entries if entry.record and entry.result.work
    ]
    # Where a measurement went wrong, the test may not have reached all the others.
    complete = measured if prune and len(measured) == len(entries) else []
    stored = store.load(outcome.test)
    for machine in dict.fromkeys([*(entry.machine for entry in entries), WORK_ONLY_FOLDER]):
        old = stored.get(machine, Stored()).records
        storing = [entry for entry in entries if entry.store and entry.machine == machine]
        fresh = [
            for_baseline(replace(entry.record, code=code)) for entry in storing if entry.record
        ]
        records = merge(old, [*fresh, *_refreshed_work_only(old, measured)], complete)
        if fresh or len(records) != len(old) or any(record not in old for record in records):
            store.save(machine, outcome.test, records)
        for entry in storing:
            entry.result.stored = True


def _refreshed_work_only(old: Sequence[Record], measured: Sequence[Record]) -> list[Record]:
    """A work-only check prefers these records, so a timed update must not leave them behind."""
    return [
        replace(as_work_only(new), conditions=record.conditions)
        for record in old
        for new in measured
        if record.conditions.work_only and not new.conditions.work_only
        if is_comparable(record, new)
        if not all(
            same_work(record.work_of(n), new.work_of(n)) for n in range(new.conditions.ranks)
        )
        or new.environment.software_changes(record.environment)
    ]
