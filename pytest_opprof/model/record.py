"""One measurement with all its processes' samples: what a baseline holds."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.model.timing import Timing
from pytest_opprof.model.units import plural
from pytest_opprof.model.work import Work


class Conditions(Struct, frozen=True):
    """Measurements are comparable only under equal conditions."""

    device: str
    threads: int | None  # None when they were left alone and nothing was timed
    cold_cache: bool = False
    work_only: bool = False
    ranks: int = 1  # of a job that torchrun started
    no_data: bool = False  # fake or meta tensors, which are never timed

    def __str__(self) -> str:
        parts = [self.device]
        parts += [plural(self.threads, "thread")] if self.threads else []
        parts += [f"{self.ranks} ranks"] if self.ranks > 1 else []
        parts += ["cold cache"] if self.cold_cache else []
        parts += ["tensors without data"] if self.no_data else ["work only"] * self.work_only
        return ", ".join(parts)


#: Tells the records in one test's file apart.
Slot = tuple[str | None, Conditions]


class Environment(Struct, frozen=True, omit_defaults=True):
    os: str
    architecture: str
    cpu_model: str
    device_model: str
    python: str
    torch: str
    packages: dict[str, str] = {}  # versions of the others whose code ran in the step

    def hardware_changes(self, old: Environment) -> list[str]:
        return _changes(
            ("OS", old.os, self.os),
            ("architecture", old.architecture, self.architecture),
            ("CPU", old.cpu_model, self.cpu_model),
            ("device", old.device_model, self.device_model),
        )

    def package_changes(self, old: Environment) -> list[str]:
        """Among the packages that both list: whether a step uses one at all is up to its code."""
        both = sorted(old.packages.keys() & self.packages.keys())
        others = ((name, old.packages[name], self.packages[name]) for name in both)
        return _changes(("torch", old.torch, self.torch), *others)

    def software_changes(self, old: Environment) -> list[str]:
        return _changes(("Python", old.python, self.python)) + self.package_changes(old)


def _changes(*rows: tuple[str, str, str]) -> list[str]:
    return [f"{name} {was or 'none'} -> {now or 'none'}" for name, was, now in rows if was != now]


class RankWork(Struct):
    ranks: list[int]
    work: Work


class Record(Struct):
    name: str | None
    conditions: Conditions
    environment: Environment
    work: Work  # of rank 0, and of every rank that `other_ranks` does not list
    samples: list[Timing] = []  # one per process
    other_ranks: list[RankWork] = []
    code: str | None = None  # a digest of the project's files when it was recorded
    sources: dict[str, str] = {}  # a hash of the test's file, and of each one whose functions ran
    # Of a machine's first baseline: its time against the code of the one that gated until then.
    accepted_change: float | None = None

    @property
    def slot(self) -> Slot:
        return self.name, self.conditions

    def work_of(self, rank: int) -> Work:
        return next(
            (rank_work.work for rank_work in self.other_ranks if rank in rank_work.ranks), self.work
        )

    def with_each_work(self, change: Callable[[Work], Work]) -> Record:
        others = [
            RankWork(rank_work.ranks, change(rank_work.work)) for rank_work in self.other_ranks
        ]
        return replace(self, work=change(self.work), other_ranks=others)
