"""One measurement with all its processes' samples: what a baseline holds."""

from __future__ import annotations

from msgspec import Struct

from pytest_opprof.model.timing import Timing
from pytest_opprof.model.units import plural
from pytest_opprof.model.work import Work


class Conditions(Struct, frozen=True):
    """Measurements are comparable only under equal conditions."""

    device: str
    threads: int | None  # None when they were left alone and nothing was timed
    cold_cache: bool = False
    work_only: bool = False

    def __str__(self) -> str:
        parts = [self.device]
        parts += [plural(self.threads, "thread")] if self.threads else []
        parts += ["cold cache"] if self.cold_cache else []
        parts += ["work only"] if self.work_only else []
        return ", ".join(parts)


class Environment(Struct, frozen=True):
    os: str
    architecture: str
    cpu_model: str
    device_model: str
    python: str
    torch: str

    def differences(self, old: Environment, *, hardware: bool) -> list[str]:
        """Each difference from `old` in hardware, or else in software."""
        names = (
            {
                "os": "OS",
                "architecture": "architecture",
                "cpu_model": "CPU",
                "device_model": "device",
            }
            if hardware
            else {"python": "Python", "torch": "torch"}
        )
        return [
            f"{label} {getattr(old, name) or 'none'} -> {getattr(self, name) or 'none'}"
            for name, label in names.items()
            if getattr(old, name) != getattr(self, name)
        ]


class Record(Struct):
    name: str | None
    conditions: Conditions
    environment: Environment
    work: Work
    samples: list[Timing] = []  # one per process
