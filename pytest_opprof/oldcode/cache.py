"""What pytest's cache keeps for the old side: uncommitted code, packages and builds."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import msgspec
import pytest
from msgspec import Struct

from pytest_opprof.model.units import printable
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import find_commit
from pytest_opprof.oldcode.project import LARGEST_SOURCE_BYTES, Listing, Project, digest
from pytest_opprof.oldcode.unpacking import (
    SharedFiles,
    make_link,
    make_real_folder,
    unpack_as_repository,
)

SNAPSHOTS, PACKAGES, BUILDS = "opprof-snapshots", "opprof-packages", "opprof-builds"
NATIVE = "opprof-native"
_UNUSED_S = 14 * 24 * 3600  # a weekly job keeps what it needs, and can miss a week


#: Gives the folder of that name, or None if nothing can be kept.
Cache = Callable[[str], Path | None]


def pytest_cache(config: pytest.Config) -> Cache:
    def folder(name: str) -> Path | None:
        with suppress(OSError, AttributeError):  # a read-only folder, or -p no:cacheprovider
            return config.cache.mkdir(name)
        return None

    return folder


_CLONES: pytest.StashKey[dict[Path, Clone]] = pytest.StashKey()
_TERMINAL: pytest.StashKey[int] = pytest.StashKey()


def announcer(config: pytest.Config) -> Callable[[str], None]:
    """Writes a line past pytest's capture, which must be off when this is first called."""
    if _TERMINAL not in config.stash:
        config.stash[_TERMINAL] = os.dup(2)
        config.add_cleanup(lambda: os.close(config.stash[_TERMINAL]))

    def announce(text: str) -> None:
        with suppress(OSError):
            os.write(config.stash[_TERMINAL], f"opprof: {printable(text)}\n".encode())

    return announce


def clone_at(config: pytest.Config, root: Path) -> Clone:
    clones = config.stash.setdefault(_CLONES, {})
    return clones.setdefault(root, Clone(root, pytest_cache(config), announcer(config)))


def claim_build_folder(cache: Cache, key: str, held: ExitStack) -> Path | None:
    """For torch's C++ extensions. None if another run has it, or there is no cache."""
    if (builds := cache(BUILDS)) is None:
        return None
    with suppress(OSError):  # which includes filelock.Timeout
        (folder := builds / key).mkdir(exist_ok=True)
        held.enter_context(filelock.FileLock(folder / "claim", blocking=False))
        folder.touch()
        for stale in folder.glob("*/lock"):  # torch would wait for ever for a build that was killed
            stale.unlink()
        return folder
    return None


def remove_unused(cache: Cache) -> None:
    """Installed packages and builds. Each is touched when it is used."""
    if (snapshots := cache(SNAPSHOTS)) is None:
        return
    with suppress(OSError):
        snapshots.touch()  # the disk's own clock, which no test has frozen
        oldest_s = snapshots.stat().st_mtime - _UNUSED_S
        for pattern in (f"{PACKAGES}/*/*", f"{BUILDS}/*", f"{NATIVE}/*"):
            for folder in snapshots.parent.glob(pattern):
                if folder.stat().st_mtime < oldest_s:
                    # Renamed first, so that what is left of it is never taken for the whole.
                    shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.unused")))


class Snapshot(Struct):
    folder: str  # which holds each changed file's content, under its hash
    base: str | None  # a commit
    changed: Listing
    deleted: list[str]
    baselines: list[str] = []  # the folders that were updated from this code
    code: str = ""  # its digest

    def listing(self, project: Project, clone: Clone) -> Listing:
        files = (project.at(self.base, clone) if self.base else {}) | self.changed
        return {path: files[path] for path in files.keys() - self.deleted}

    def unpack(self, clone: Clone, target: Path, shared: SharedFiles) -> None:
        target.mkdir(parents=True, exist_ok=True)
        if self.base:
            unpack_as_repository(clone, self.base, target, shared)
        for path in (*self.deleted, *self.changed):
            make_real_folder(target, (target / path).parent)
            (target / path).unlink(missing_ok=True)
        for path, blob in self.changed.items():
            if (content := Path(self.folder, blob)).exists():
                shutil.copy(content, target / path)
            elif (clone.root / path).exists():  # too large to be source, so it is treated as data
                make_link(target / path, clone.root / path)


@contextmanager
def keeping_snapshot(
    project: Project, clone: Clone, folder: Path, baselines: Path
) -> Iterator[None]:
    """Saves it, and keeps other runs from pruning it before its baselines are written."""
    folder.chmod(0o700)  # the files may be private
    root, code = Path(project.root), digest(project.files)
    base = find_commit(root, "HEAD") if project.has_git else None
    committed = project.at(base, clone) if base else {}
    changed = {path: blob for path, blob in project.files.items() if committed.get(path) != blob}
    earlier = load_snapshot(folder, code)
    users = sorted({str(baselines), *(earlier.baselines if earlier else ())})
    snapshot = Snapshot("", base, changed, sorted(committed.keys() - project.files.keys()), users)
    with filelock.FileLock(folder / f"{os.getpid()}.lock"):
        for path, blob in changed.items():
            source = root / path
            if source.is_file() and source.stat().st_size <= LARGEST_SOURCE_BYTES:
                shutil.copyfile(source, folder / blob)
                (folder / blob).chmod(0o600 | source.stat().st_mode & 0o100)
        # Last, so that a snapshot that was cut short is not found.
        (folder / f"{code}.json").write_text(json.dumps(msgspec.to_builtins(snapshot)))
        yield


def prune_snapshots(folder: Path, baselines: Path, codes_in: Callable[[Path], set[str]]) -> None:
    """Removes the copies that no baseline stands for. It waits for a time when no update runs."""
    for lock in folder.glob("*.lock"):
        try:
            with filelock.FileLock(lock, blocking=False):
                lock.unlink(missing_ok=True)
        except filelock.Timeout:
            return
    needed: set[str] = set()
    for file in folder.glob("*.json"):
        snapshot = load_snapshot(folder, file.stem)
        users = [baselines, *map(Path, snapshot.baselines)] if snapshot else []
        if snapshot and any(file.stem in codes_in(path) for path in users):
            needed |= {file.name, *snapshot.changed.values()}
    for file in folder.iterdir():
        if file.name not in needed:
            with suppress(OSError):
                file.unlink()


def load_snapshot(folder: Path, code: str) -> Snapshot | None:
    """`code` is the digest that a baseline holds."""
    try:
        text = (folder / f"{code}.json").read_text() if code.isalnum() else ""
        snapshot = msgspec.convert(json.loads(text), Snapshot)
    except (OSError, ValueError, msgspec.ValidationError):
        return None
    snapshot.folder, snapshot.code = str(folder), code
    return snapshot
