"""The doctor's runs, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_opprof.doctor.checks import Check, check_gate, check_known_steps, check_noise
from pytest_opprof.doctor.runs import Project, find_device

# Stored samples on a shared machine miss less than this now and then, and the doctor must not.
_PLANTED_FOR_STORED, _PLANTED_FOR_PAIRS = 4, 2


@contextmanager
def examine(device: str | None) -> Iterator[tuple[str, Iterator[Check]]]:
    """The device, and its checks as each run ends."""
    with tempfile.TemporaryDirectory(prefix="opprof-doctor-") as name:
        device = device or find_device(Path(name, "device"))
        yield device, _checks(Path(name), device)


def _checks(folder: Path, device: str) -> Iterator[Check]:
    known, old, new = (Project(folder / name, device) for name in ("known", "old", "new"))
    known.copy("known_steps.py")
    counted = known.run("--opprof-update", "--opprof-runs=1")
    yield from (checks := list(check_known_steps(counted, known, device)))
    if not any(check.ok for check in checks):
        return  # nothing can be measured, and the gates would only say so again

    old.copy("timed_steps.py")
    old.run("--opprof-update")
    new.copy("timed_steps.py", _PLANTED_FOR_STORED)
    stored = new.run("--opprof-stored-only", f"--opprof-baselines={old.folder / 'baselines'}")
    yield from check_gate("stored", stored)

    new.copy("timed_steps.py", _PLANTED_FOR_PAIRS)
    paired = new.run(f"--opprof-against={old.folder}")
    yield from check_gate("paired", paired)
    yield check_noise(stored, paired)
