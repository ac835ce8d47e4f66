"""The folders in pytest's cache that serve the old side, and when they are removed."""

from __future__ import annotations

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import pytest

SNAPSHOTS, PACKAGES, BUILDS = "opprof-snapshots", "opprof-packages", "opprof-builds"
_UNUSED_S = 14 * 24 * 3600  # a weekly job keeps what it needs, and can miss a week


def cache_folder(config: pytest.Config, name: str) -> Path | None:
    with suppress(OSError, AttributeError):  # a read-only folder, or -p no:cacheprovider
        return config.cache.mkdir(name)
    return None


def claim_build_folder(config: pytest.Config, key: str, held: ExitStack) -> Path | None:
    """For torch's C++ extensions. None if another run has it, or there is no cache."""
    if (builds := cache_folder(config, BUILDS)) is None:
        return None
    with suppress(OSError):  # which includes filelock.Timeout
        (folder := builds / key).mkdir(exist_ok=True)
        held.enter_context(filelock.FileLock(folder / "claim", blocking=False))
        folder.touch()
        for stale in folder.glob("*/lock"):  # torch would wait for ever for a build that was killed
            stale.unlink()
        return folder
    return None


def remove_unused(config: pytest.Config) -> None:
    """Installed packages and builds. Each is touched when it is used."""
    if (snapshots := cache_folder(config, SNAPSHOTS)) is None:
        return
    with suppress(OSError):
        snapshots.touch()  # the disk's own clock, which no test has frozen
        oldest_s = snapshots.stat().st_mtime - _UNUSED_S
        for pattern in (f"{PACKAGES}/*/*", f"{BUILDS}/*"):
            for folder in snapshots.parent.glob(pattern):
                if folder.stat().st_mtime < oldest_s:
                    # Renamed first, so that what is left of it is never taken for the whole.
                    shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.unused")))
