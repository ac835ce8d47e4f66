"""What torchrun, srun or mpirun has told this process. Free of torch, to check settings early."""

from __future__ import annotations

import os
from typing import NamedTuple

import pytest

from pytest_opprof.options import Settings


class Launch(NamedTuple):
    rank: int
    size: int
    per_host: int

    @property
    def command(self) -> str:
        """What goes before "pytest" to start such a job again."""
        hosts = f" --nnodes={self.size // self.per_host} ..." if self.per_host < self.size else ""
        return f"torchrun --nproc-per-node={self.per_host}{hosts} -m"


def find_launch() -> Launch | None:
    """None unless this is one of several ranks."""
    size = os.environ.get("WORLD_SIZE", "1")
    if "RANK" not in os.environ or not size.isdecimal() or int(size) < 2:
        return None
    return Launch(int(os.environ["RANK"]), int(size), int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def refuse_further_processes(config: pytest.Config, settings: Settings) -> None:
    if settings.paired or (settings.restore_packages and config.option.opprof_restore_packages):
        raise pytest.UsageError(
            "under torchrun the old code cannot run in turns with the new, since that would take "
            "a second job. Run --opprof-update on the old code, and then --opprof on the new"
        )
    if getattr(config.option, "numprocesses", None) or getattr(config.option, "tx", None):
        raise pytest.UsageError(
            "under torchrun all ranks must run the same test at the same time; pass -n 0"
        )
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise pytest.UsageError(
            "RANK and WORLD_SIZE say that this is one of several ranks, which find each other by "
            "MASTER_ADDR and MASTER_PORT. Set those too, or unset WORLD_SIZE to run alone"
        )
