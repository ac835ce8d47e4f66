"""Finds the code that a baseline stands for. This runs where the baselines are: the controller.

People update with a dirty tree, then commit, rebase and squash, so a recorded HEAD would be wrong
or gone. The commit that brought the file in holds the code that was accepted with it.
"""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pytest
from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.baselines.folder import RECORD_AGAIN, recorded_codes
from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode
from pytest_opprof.model.record import Record, Slot
from pytest_opprof.oldcode.cache import (
    SNAPSHOTS,
    Snapshot,
    cache_folder,
    keeping_snapshot,
    load_snapshot,
    prune_snapshots,
    remove_unused,
)
from pytest_opprof.oldcode.git import HOW_TO_DEEPEN, GitError, git, git_bytes, git_entries
from pytest_opprof.oldcode.project import (
    Listing,
    Project,
    TooManyFiles,
    changed_native_file,
    digest,
    is_build_file,
    scan_project,
)
from pytest_opprof.options import Settings


class Change(NamedTuple):
    commit: str
    time_s: int
    cut_off: bool  # a shallow clone begins here, and so seems to add every file
    parent: str | None
    code: str | None  # the digest that the measurement had then


def last_change(repository: Path, file: Path, record: Record) -> Change | None:
    """None if that measurement, as it is now, has not been committed."""
    if not file.is_relative_to(repository):
        return None
    commit, path = "HEAD", file.relative_to(repository).as_posix()
    if not (then := _same_recording(record, repository, commit, path)):
        return None
    while True:
        # Not --first-parent: a branch that merges a new baseline would name its own merge.
        line = git(repository, "log", "-1", "--format=%H %ct", commit, "--", path)
        commit, time_s = line.split()
        parents = git(repository, "rev-parse", f"{commit}^@").split()
        same = (
            (parent, earlier, found)
            for parent in parents
            for earlier in _earlier_paths(repository, parent, commit, path)
            if (found := _same_recording(record, repository, parent, earlier))
        )
        if (before := next(same, None)) is None:
            cut_off = not parents and _has_parent(repository, commit)
            return Change(commit, int(time_s), cut_off, next(iter(parents), None), then.code)
        # That commit only moved or reformatted the file, or changed another measurement in it.
        commit, path, then = before


def _earlier_paths(repository: Path, parent: str, commit: str, path: str) -> list[str]:
    """Where it may have been: under the same name, or with the very same bytes under any."""
    options = ("-r", "--no-renames", "--diff-filter=D")
    entries = git_entries(repository, "diff-tree", *options, parent, commit)
    blob, name = git(repository, "rev-parse", f"{commit}:{path}"), PurePosixPath(path).name
    deleted = zip(entries[::2], entries[1::2], strict=True)
    return [path, *(one for how, one in deleted if blob in how or PurePosixPath(one).name == name)]


def _has_parent(repository: Path, commit: str) -> bool:
    """By the commit's own text, which names parents that a shallow clone lacks."""
    header = git(repository, "cat-file", "commit", commit).partition("\n\n")[0]
    return "\nparent " in header


def _same_recording(record: Record, repository: Path, commit: str, path: str) -> Record | None:
    with suppress(GitError, CorruptBaseline, NewerBaseline):
        baseline = decode(git_bytes(repository, "cat-file", "blob", f"{commit}:{path}"))
        return next((r for r in baseline.measurements if _identity(r) == _identity(record)), None)
    return None


def _identity(record: Record) -> object:
    """What no rewriting of the file changes. No two recordings have the same times."""
    untimed = None if record.samples else record.code
    return record.slot, record.environment, record.work.counts, record.samples, untimed


_PROSE = (".md", ".rst")


class BaselineCode(Struct, kw_only=True):
    same: bool = False  # as the work tree's
    unavailable: str | None = None  # why it cannot run, and the cure
    commit: str | None = None
    edited: str | None = None  # a file that differs between what was measured and the commit
    changed_native_file: str | None = None
    snapshot: Snapshot | None = None
    key: str = ""  # equal for equal code, so that one old side serves them all
    changed_at_s: float = math.inf  # when the baseline was committed


class CodeFinder:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._keeping = ExitStack()
        self._describe_commit = functools.cache(self._describe_commit_once)
        self._at = functools.cache(self._at_once)
        self._todays = functools.cache(lambda: self._describe(self._files))
        outputs = (
            settings.baselines,
            settings.report,
            settings.json,
            settings.markdown,
            settings.export,
        )
        self.project: Project | None = None
        #: The digest of the work tree, for a new baseline to hold.
        self.current: str | None = None
        self._no_project = ""
        try:
            self.project = scan_project(config.rootpath, [path for path in outputs if path])
            self.current = digest(self.project.files)
        except (TooManyFiles, GitError) as error:
            self._no_project = str(error)

    def keep_snapshot(self) -> None:
        """If this fails, the check that misses the snapshot says so."""
        with suppress(OSError, GitError):
            if self.project and (folder := cache_folder(self._config, SNAPSHOTS)):
                keeping = keeping_snapshot(self.project, folder, self._settings.baselines)
                self._keeping.enter_context(keeping)

    def tidy_cache(self) -> None:
        """Call once the baselines are written."""
        self._keeping.close()
        remove_unused(self._config)
        changes_baselines = self._settings.update or self._settings.prune
        if changes_baselines and (folder := cache_folder(self._config, SNAPSHOTS)):
            with suppress(OSError):
                prune_snapshots(folder, self._settings.baselines, functools.cache(recorded_codes))

    def find(self, file: Path, slot: Slot) -> BaselineCode:
        if self.project is None:
            return BaselineCode(unavailable=self._no_project)
        try:
            (record, *_) = (r for r in decode(file.read_bytes()).measurements if r.slot == slot)
            return self._find(self.project, file.resolve(), record)
        except (GitError, OSError, CorruptBaseline, NewerBaseline, ValueError) as error:
            return BaselineCode(unavailable=f"it could not be read ({error})")

    def _find(self, project: Project, file: Path, record: Record) -> BaselineCode:
        change = last_change(Path(project.root), file, record) if project.has_git else None
        recorded = change.code if change else record.code
        folder = cache_folder(self._config, SNAPSHOTS)
        snapshot = load_snapshot(folder, recorded) if folder and recorded else None
        if recorded == self.current:
            code = self._todays()
        elif change and not change.cut_off:
            code = self._committed(change, record, snapshot)
        elif snapshot:
            code = self._describe_snapshot(snapshot)
        elif change:
            lacking = "this shallow clone lacks the commit that recorded the baseline"
            code = BaselineCode(unavailable=f"{lacking}. {HOW_TO_DEEPEN}")
        else:
            lacking = "the baseline is not committed, and pytest's cache has no copy of its code"
            cure = f"Commit baselines with the code that they measured, or {RECORD_AGAIN}"
            code = BaselineCode(unavailable=f"{lacking}. {cure}")
        return replace(code, changed_at_s=change.time_s if change else math.inf)

    def _committed(self, change: Change, record: Record, snapshot: Snapshot | None) -> BaselineCode:
        """The commit's code, unless it was edited after the update and the original can be had."""
        code, (files, files_digest) = self._describe_commit(change.commit), self._at(change.commit)
        if files_digest == change.code:
            return code
        if change.parent and self._at(change.parent)[1] == change.code:
            parent = self._describe_commit(change.parent)
            return code if parent.key == code.key else parent
        # After a rebase or a squash other files differ too, which is no sign of an edit.
        differing = (
            p for p, blob in record.sources.items() if not files.get(p, blob).startswith(blob)
        )
        edited = min(differing, default=None)
        if snapshot and (edited or self._edited_since(snapshot, change.commit)):
            with suppress(GitError):  # its base commit may be gone
                return replace(self._describe_snapshot(snapshot), edited=edited)
        if edited and code.key == self._todays().key:
            lacking = f"{edited} was edited between the update and its commit"
            cure = f"Check that the edit is not slower, then {RECORD_AGAIN}"
            return BaselineCode(unavailable=f"{lacking}. {cure}", edited=edited)
        return replace(code, edited=edited)

    @property
    def _files(self) -> Listing:
        assert self.project is not None
        return self.project.files

    def _at_once(self, commit: str) -> tuple[Listing, str]:
        assert self.project is not None
        return (files := self.project.at(commit)), digest(files)

    def _describe_snapshot(self, snapshot: Snapshot) -> BaselineCode:
        assert self.project is not None
        code = self._describe(snapshot.listing(self.project))
        return replace(code, snapshot=snapshot)

    def _edited_since(self, snapshot: Snapshot | None, commit: str) -> bool:
        """Whether today's code was edited after the update, then committed with its baseline."""
        assert self.project is not None
        if snapshot is None or not self._describe_commit(commit).same:
            return False
        with suppress(GitError):  # its base commit may be gone
            then = snapshot.listing(self.project)
            return any(
                then.get(path, blob) != blob
                for path, blob in self.project.files.items()
                if path.endswith(".py")
            )
        return False

    def _describe_commit_once(self, commit: str) -> BaselineCode:
        return replace(self._describe(self._at(commit)[0]), commit=commit)

    def _describe(self, files: Listing) -> BaselineCode:
        assert self.project is not None
        code = {path: blob for path, blob in files.items() if not path.endswith(_PROSE)}
        found = BaselineCode(same=files == self.project.files, key=digest(code))
        native = found.changed_native_file = changed_native_file(files, self.project.files)
        # A build file changes with every version. It matters only if a build product is loaded.
        if native and not is_build_file(native):
            found.unavailable = (
                f"{native} has changed, so this build does not fit it. Build the old code in an "
                "environment of its own, and pass --opprof-against with --opprof-against-python"
            )
        return found
