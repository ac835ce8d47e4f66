"""One measurement on its way to a verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence, Failure, Rules
from pytest_opprof.judge.verdict import Decision, decide
from pytest_opprof.model.metrics import STREAM_TIMES
from pytest_opprof.model.timing import Pair, is_uneven
from pytest_opprof.oldcode.edits import find_edits
from pytest_opprof.oldcode.side import Side
from pytest_opprof.replicas.protocol import MeasurementRequest
from pytest_opprof.run.measured import Measured


@dataclass
class PendingVerdict:
    measured: Measured
    evidence: Evidence
    rules: Rules
    old_side: Side | None = None
    old_test: str | None = None  # its id there, if it has been renamed
    find_commit: Callable[[], str | None] = lambda: None  # that recorded the baseline
    old_measured: Measured | None = None  # the last that the old side profiled
    old_warm_steps: int | None = None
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
            None if self.measured.fell_to_cpu and profiles else conditions.device,
            conditions.threads,
            conditions.cold_cache,
            self.old_warm_steps if old_side else self.measured.warm_steps,
            wanted,
            bool(record.samples) and (is_uneven(record.samples) or self._gates_an_uneven_part),
        )

    @property
    def _gates_an_uneven_part(self) -> bool:
        gated = {*self.rules.tolerances, *self.rules.budgets, *STREAM_TIMES}
        return not gated.isdisjoint(self.measured.record.samples[0].uneven_parts)

    def decide(self) -> Decision:
        old, new = self.old_measured, self.measured
        return decide(
            self.evidence,
            self.rules,
            lambda: find_edits(old.definitions, new.definitions) if old else [],
        )


def open_verdict(test: str, measured: Measured, rules: Rules) -> PendingVerdict:
    """`rules` are the run's, which the test's own complete."""
    own = measured.rules
    rules = replace(
        own,
        runs=own.runs or rules.runs,
        tests=rules.tests,
        update=rules.update,
        strict=rules.strict,
    )
    evidence = Evidence(
        test=test,
        record=measured.record,
        unmeasured_reason=measured.unmeasured_reason,
        excused=measured.device_absent,
        notes=list(measured.notes),
        from_files=measured.from_file,
    )
    if measured.reference:
        evidence.speedups.append(Pair(measured.record.samples[0], measured.reference))
    if measured.input_error:
        evidence.failures.append(Failure("input", measured.input_error, fails=True))
    return PendingVerdict(measured, evidence, rules)
