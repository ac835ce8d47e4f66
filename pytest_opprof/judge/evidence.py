"""What the judge is given, and the checks from which it picks the worst."""

from __future__ import annotations

from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.causes.places import Edit
from pytest_opprof.judge.result import Verdict
from pytest_opprof.model.record import Record
from pytest_opprof.model.sweeps import SweepPoint
from pytest_opprof.model.timing import CompileTime, Pair, Timing
from pytest_opprof.model.work import Work

T = TypeVar("T")
Whose = Literal["this side", "old side", "input"]


class Rules(Struct, kw_only=True):
    budgets: dict[str, float] = {}  # by marker argument, and "at_least" for a speedup
    tolerances: dict[str, float | None] = {}  # by metric, where the default does not apply
    runs: int | None = None  # the user's limit on processes, or on pairs of them
    tests: int = 1  # how many share the run's error rate
    compile_time: bool = False  # cold compilation is measured, and gated
    items: float | None = None  # that one step processes
    sweep: SweepPoint | None = None
    update: bool = False
    strict: bool = False


class Failure(Struct):
    """Why a sample could not be had, and whose fault that is."""

    whose: Whose
    reason: str
    fails: bool = False  # bad input, or a crash that the old side does not share
    no_second_process: bool = False  # the device allows none, so the first one must decide


class Sample(Struct):
    """What one more process, or pair of processes, gave."""

    alone: Timing | None = None
    pair: Pair | None = None
    speedup: Pair | None = None
    old_record: Record | None = None  # the old side's work, and its time if this side gave none
    missing: str | None = None  # the other side of a paired run lacks the measurement
    same_file: bool = False  # it read the first process's trace again, which confirms nothing
    failure: Failure | None = None
    cold_compiles: list[CompileTime] = []  # this side's, and then any old side's
    compile_failure: str | None = None
    cold_start: Pair | None = None  # each side's first call in a fresh process, as its one step
    cold_start_failure: str | None = None
    new_imports: list[str] = []  # in this side's first call, and not in the old side's
    explained: Work | None = None  # the same work, with the lines inside its fused kernels
    note: str | None = None
    old_work_differs: bool = False  # from the baseline's, which is other hardware's
    recount: Work | None = None  # this side's work, in another process
    cannot_recount: bool = False


class Evidence(Struct, kw_only=True):
    test: str
    record: Record  # the first process's work, and each sample that was taken alone
    pairs: list[Pair] = []
    speedups: list[Pair] = []  # the function as "new", and the one that it must beat as "old"
    baseline: Record | None = None  # without samples if those are another machine's
    old_side: Literal["source", "ref"] | None = None  # what pairs can be taken with
    old_record: Record | None = None
    old_code_is_exact: bool = False  # so that its work need not be counted to be sure of that
    baseline_commit: str | None = None
    same_code: bool = False  # neither the files nor the packages differ from the baseline's
    same_files: bool = False
    no_source: str | None = None  # why the baseline's code cannot run, although it differs
    software_changes: list[str] = []
    upgrades: list[str] = []  # of packages, which the old side has too, so that no pair shows them
    replaces_another_machines: bool = False  # this update's baseline will gate in its place
    commit_was_edited: bool = False  # between the update and the commit of its baseline
    # The baseline's hardware is not this one, and nothing else would make its code do other work.
    only_hardware_differs: bool = False
    old_work_differs: bool = False
    recounts: list[Work] = []
    cannot_recount: bool = False
    edits: list[Edit] = []
    from_files: bool = False  # traces that another tool recorded
    same_file: bool = False
    missing: str | None = None  # why there is no baseline
    has_other_baseline: bool = False  # which should have served, such as one that is damaged
    unmeasured_reason: str | None = None  # why the first process has no honest figure
    excused: bool = False  # no figure is due: the device is absent, or the test has failed anyway
    failures: list[Failure] = []
    compile_pairs: list[tuple[CompileTime, CompileTime]] = []  # new and old, with empty caches
    compile_failure: str | None = None  # why no more of those can be had
    cold_starts: list[Pair] = []
    cold_start_failure: str | None = None
    new_imports: list[str] = []
    wanted_samples: int = 0  # taken alone, for a rule that spans several measurements
    notes: list[str] = []

    def add(self, sample: Sample) -> Evidence:
        alone = [] if sample.same_file else _some(sample.alone)
        added = replace(
            self,
            record=replace(self.record, samples=[*self.record.samples, *alone]),
            pairs=[*self.pairs, *_some(sample.pair)],
            speedups=[*self.speedups, *_some(sample.speedup)],
            failures=[*self.failures, *_some(sample.failure)],
            old_record=sample.old_record or self.old_record,
            missing=sample.missing or self.missing,
            same_file=sample.same_file or self.same_file,
            compile_failure=sample.compile_failure or self.compile_failure,
            cold_starts=[*self.cold_starts, *_some(sample.cold_start)],
            cold_start_failure=sample.cold_start_failure or self.cold_start_failure,
            new_imports=sample.new_imports or self.new_imports,
            notes=[*self.notes, *_some(sample.note)],
            old_work_differs=sample.old_work_differs or self.old_work_differs,
            recounts=[*self.recounts, *_some(sample.recount)],
            cannot_recount=sample.cannot_recount or self.cannot_recount,
        )
        if work := sample.explained:
            added.record = _with_work(added.record, ops=work.ops, profiled_us=work.profiled_us)
        if self.old_side == "ref" and sample.old_record:
            added.baseline = sample.old_record
            added.software_changes = self.record.environment.software_changes(
                sample.old_record.environment
            )
        elif self.baseline and sample.old_record and sample.old_record.samples:
            added.baseline = replace(self.baseline, samples=sample.old_record.samples)
        elif self.old_side == "source" and sample.failure and not added.pairs:
            added.no_source = sample.failure.reason
        if added.baseline and sample.old_record and self.only_hardware_differs:
            added.baseline = replace(added.baseline, work=sample.old_record.work)
        added._add_compiles(sample.cold_compiles)
        return added

    def _add_compiles(self, times: list[CompileTime]) -> None:
        if times:
            cold = [*self.record.work.cold_compiles, times[0]]
            self.record = _with_work(self.record, cold_compiles=cold)
            self.compile_pairs = [*self.compile_pairs, *((times[0], old) for old in times[1:])]
        if olds := [old for _, old in self.compile_pairs]:  # they replace the stored ones
            self.baseline, self.old_record = (
                record and _with_work(record, cold_compiles=olds)
                for record in (self.baseline, self.old_record)
            )

    def failure(self, *whose: Whose) -> Failure | None:
        return next((failure for failure in self.failures if failure.whose in whose), None)

    @property
    def can_pair(self) -> bool:
        return bool(self.old_side) and not (self.failures or self.missing)

    @property
    def samples(self) -> list[Timing]:
        """This side's, one from each process or pair, the first process's first."""
        if self.pairs:
            return [self.record.samples[0], *(pair.new for pair in self.pairs)]
        return self.record.samples


class Check(Struct):
    verdict: Verdict
    metric: str | None
    reason: str
    open: bool = False  # another sample could change it
    suspect: bool = False  # it looks like a change
    of_budget: bool = False
    about_time: bool = False  # against a baseline or an other side


def _with_work(record: Record, **fields: object) -> Record:
    return replace(record, work=replace(record.work, **fields))


def _some(item: T | None) -> list[T]:
    return [] if item is None else [item]
