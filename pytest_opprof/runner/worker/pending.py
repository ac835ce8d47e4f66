"""One measurement on its way to a verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.model.timing import is_uneven
from pytest_opprof.runner.replicas.protocol import MeasurementRequest
from pytest_opprof.runner.worker.measured import Measured


@dataclass
class PendingVerdict:
    measured: Measured
    evidence: Evidence
    rules: Rules
    fell_to_cpu: bool = False  # it names no device, and used no accelerator
    prepare_old_side: Callable[[], str] | None = None  # gives its name in the pool
    find_commit: Callable[[], str | None] = lambda: None  # that recorded the baseline
    old_measured: Measured | None = None  # the last that the old side profiled
    timelines: Sequence[tuple[str, bytes]] = ()  # labelled, if not just this process's own

    def request(
        self, *, wanted: bool, old_side: bool = False, profiles: bool = False
    ) -> MeasurementRequest:
        """This side's conditions. The old side reads its own figures, once it has them."""
        record, old = self.measured.record, self.old_measured
        conditions = record.conditions
        return MeasurementRequest(
            record.name,
            old.figures if old_side and old else self.measured.figures,
            None if self.fell_to_cpu and profiles else conditions.device,
            conditions.threads,
            conditions.cold_cache,
            (old.warm_steps if old else None) if old_side else self.measured.warm_steps,
            wanted,
            bool(record.samples) and is_uneven(record.samples),
        )
