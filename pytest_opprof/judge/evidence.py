"""What the judge is given, and the checks from which it picks the worst."""

from __future__ import annotations

from msgspec import Struct

from pytest_opprof.judge.result import Verdict
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import Timing

BUDGETS = {
    "budget_us": "time_us",
    "budget_wall_us": "wall_us",
    "budget_flops": "flops",
    "budget_peak_bytes": "peak_bytes",
    "budget_kernels": "kernel_count",
    "budget_syncs": "syncs",
    "budget_graph_breaks": "graph_breaks",
}
DEFAULT_RUNS = 5


class Rules(Struct, kw_only=True):
    budgets: dict[str, float] = {}  # by marker argument, and "at_least" for a speedup
    tolerances: dict[str, float | None] = {}  # by metric, where the default does not apply
    runs: int = DEFAULT_RUNS
    laps: int = 0  # how often the replicas may then run the test again
    tests: int = 1  # how many share the run's error rate
    update: bool = False
    strict: bool = False


class Evidence(Struct, kw_only=True):
    test: str
    record: Record  # its first sample is the screening process's
    references: list[Timing] = []  # a speedup's other side, one per sample
    baseline: Record | None = None
    # The baseline's samples are then the other side's, taken in turns with record.samples[1:].
    paired: bool = False
    from_files: bool = False  # traces that another tool recorded
    missing: str | None = None  # why there is no baseline, or none for time
    unmeasured_reason: str | None = None  # why there is no honest figure
    input_error: str | None = None  # bad input, such as a damaged baseline: always fails
    replica_problem: str | None = None  # why no further process will come
    laps: int = 0  # those that are in the samples
    notes: list[str] = []

    @property
    def replicates(self) -> int:
        """How many processes, or pairs of them, have given a sample."""
        return len((self.baseline if self.paired and self.baseline else self.record).samples)

    def is_final(self, rules: Rules) -> bool:
        used_up = self.replicates >= rules.runs and self.laps >= rules.laps
        return self.replica_problem is not None or used_up


class Check(Struct):
    verdict: Verdict
    metric: str | None
    reason: str
    open: bool = False  # another process could settle it
    suspect: bool = False  # it may yet turn out to be a change
