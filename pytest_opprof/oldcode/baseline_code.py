"""Finds the code that a baseline stands for. This runs where the baselines are: the controller.

People update with a dirty tree, then commit, rebase and squash, so a recorded HEAD would be wrong
or gone. The commit that brought the file in holds the code that was accepted with it.
"""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.baselines.folder import RECORD_AGAIN, recorded_codes
from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode
from pytest_opprof.model.record import Record, Slot
from pytest_opprof.oldcode.against import find_base
from pytest_opprof.oldcode.baseline_commits import BaselineCommits, Change
from pytest_opprof.oldcode.cache import (
    SNAPSHOTS,
    Snapshot,
    clone_at,
    keeping_snapshot,
    load_snapshot,
    prune_snapshots,
    pytest_cache,
    remove_unused,
)
from pytest_opprof.oldcode.git import GitError, find_commit
from pytest_opprof.oldcode.project import (
    Listing,
    Project,
    TooManyFiles,
    digest,
    scan_project,
)
from pytest_opprof.oldcode.side import Side
from pytest_opprof.options import Settings

_PROSE = (".md", ".rst")


class BaselineCode(Struct, kw_only=True):
    same: bool = False  # as the work tree's
    differs_in_setup: str | None = None  # of a base: a file that may choose packages or settings
    unavailable: str | None = None  # why it cannot run, and the cure
    commit: str | None = None
    side: Side = Side()  # one for all commits of equal code, so that its processes serve them all
    exact: bool = False  # the files that ran are known to be the ones that were measured
    edited: str | None = None  # a file that differs between what was measured and the commit
    test: str | None = None  # the id that the test has in that code
    changed_at_s: float = math.inf  # when the baseline was committed


class CodeFinder:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._cache = pytest_cache(config)
        self._settings = settings
        self._keeping = ExitStack()
        self._describe_commit = functools.cache(self._describe_commit_once)
        self._at = functools.cache(self._at_once)
        self._sides: dict[str, Side] = {}  # by the digest of their code
        self.project: Project | None = None
        #: The digest of the work tree, for a new baseline to hold.
        self.current: str | None = None
        self._no_project = ""
        self._base: str | None = None
        try:
            self.project = scan_project(config.rootpath, settings.outputs)
            self._clone = clone_at(config, Path(self.project.root))
            self._commits = BaselineCommits(self._clone, settings.baselines.resolve())
            self.current = digest(self.project.files)
        except (TooManyFiles, GitError) as error:
            self._no_project = str(error)

    def keep_snapshot(self) -> None:
        """If this fails, the check that misses the snapshot says so."""
        with suppress(OSError, GitError):
            if self.project and (folder := self._cache(SNAPSHOTS)):
                keeping = keeping_snapshot(
                    self.project, self._clone, folder, self._settings.baselines
                )
                self._keeping.enter_context(keeping)

    def tidy_cache(self) -> None:
        """Call once the baselines are written."""
        self._keeping.close()
        remove_unused(self._cache)
        changes_baselines = self._settings.update or self._settings.prune
        if changes_baselines and (folder := self._cache(SNAPSHOTS)):
            with suppress(OSError):
                prune_snapshots(folder, self._settings.baselines, functools.cache(recorded_codes))

    def find(self, file: Path, slot: Slot) -> BaselineCode:
        if self.project is None:
            return BaselineCode(unavailable=self._no_project)
        try:
            baseline = decode(file.read_bytes())
            (record, *_) = (found for found in baseline.measurements if found.slot == slot)
            return self._find(self.project, file.resolve(), baseline.test, record)
        except (GitError, OSError, CorruptBaseline, NewerBaseline, ValueError) as error:
            return BaselineCode(unavailable=f"it could not be read: {error}")

    def find_base(self, baseline_commit: str | None) -> BaselineCode | None:
        """The code that this change is to be merged into, if it was held to that baseline too."""
        if not (self.project and self.project.has_git and self._settings.base):
            return None
        try:
            if self._base is None:
                self._base = find_base(self._clone, self._settings.base)
            if self._base == find_commit(self._clone, "HEAD"):
                return None  # this is the base's own run, whatever a build has added to its files
            changed = (path for path, _ in self._at(self._base)[0].items() ^ self._files.items())
            setup = min(filter(_may_be_setup, changed), default=None)
            code = replace(self._describe_commit(self._base), differs_in_setup=setup)
            had_it = baseline_commit and self._clone.merge_base(baseline_commit, self._base)
            return code if had_it == baseline_commit and baseline_commit else None
        except GitError as error:
            return BaselineCode(unavailable=f"{self._settings.base}: {error}")

    def _find(self, project: Project, file: Path, test: str, record: Record) -> BaselineCode:
        change = self._commits.last_change(file, test, record) if project.has_git else None
        no_history = None
        try:
            while change and change.cut_off and change.code != self.current:
                if self._at(change.commit)[1] == change.code or not self._commits.deepen():
                    change = change._replace(cut_off=False)
                else:
                    change = self._commits.last_change(file, test, record)
        except GitError as error:
            no_history = error
        recorded = change.code if change else record.code
        folder = self._cache(SNAPSHOTS)
        snapshot = load_snapshot(folder, recorded) if folder and recorded else None
        if recorded == self.current:
            code = BaselineCode(same=True, exact=True)
        elif change and not change.cut_off:
            code = self._committed(change, record, snapshot)
        elif snapshot:
            code = self._describe_snapshot(snapshot)
        else:
            code = BaselineCode(unavailable=_why_unavailable(project, no_history))
        return replace(
            code,
            test=change.test if change else test,
            changed_at_s=change.time_s if change else math.inf,
        )

    def _committed(self, change: Change, record: Record, snapshot: Snapshot | None) -> BaselineCode:
        """The commit's code, unless it was edited after the update and the original can be had."""
        code, (files, files_digest) = self._describe_commit(change.commit), self._at(change.commit)
        if files_digest == change.code:
            return replace(code, exact=True)
        if change.parent and self._at(change.parent)[1] == change.code:
            return replace(self._describe_commit(change.parent), exact=True)
        # After a rebase or a squash other files differ too, which is no sign of an edit.
        differing = (
            p for p, blob in record.sources.items() if not files.get(p, blob).startswith(blob)
        )
        edited = min(differing, default=None)
        if snapshot and (edited or self._edited_since(snapshot, change.commit)):
            with suppress(GitError):  # its base commit may be gone
                return replace(self._describe_snapshot(snapshot), edited=edited)
        if edited and _code_digest(files) == _code_digest(self._files):
            lacking = f"{edited} was edited between the update and its commit"
            cure = f"Check that the edit is not slower, then {RECORD_AGAIN}"
            return BaselineCode(unavailable=f"{lacking}. {cure}", edited=edited)
        return replace(code, edited=edited, exact=bool(record.sources) and not edited)

    @property
    def _files(self) -> Listing:
        assert self.project is not None
        return self.project.files

    def _at_once(self, commit: str) -> tuple[Listing, str]:
        assert self.project is not None
        return (files := self.project.at(commit, self._clone)), digest(files)

    def _describe_snapshot(self, snapshot: Snapshot) -> BaselineCode:
        assert self.project is not None
        files = snapshot.listing(self.project, self._clone)
        return replace(self._describe(files, Side(snapshot=snapshot.code)), exact=True)

    def _edited_since(self, snapshot: Snapshot | None, commit: str) -> bool:
        """Whether today's code was edited after the update, then committed with its baseline."""
        assert self.project is not None
        if snapshot is None or not self._describe_commit(commit).same:
            return False
        with suppress(GitError):  # its base commit may be gone
            then = snapshot.listing(self.project, self._clone)
            return any(
                then.get(path, blob) != blob
                for path, blob in self.project.files.items()
                if path.endswith(".py")
            )
        return False

    def _describe_commit_once(self, commit: str) -> BaselineCode:
        return replace(self._describe(self._at(commit)[0], Side(commit=commit)), commit=commit)

    def _describe(self, files: Listing, side: Side) -> BaselineCode:
        if files == self._files:
            return BaselineCode(same=True)
        return BaselineCode(side=self._sides.setdefault(digest(files), side))


def _may_be_setup(path: str) -> bool:
    return path.endswith(("setup.py", "noxfile.py")) or not path.endswith((".py", *_PROSE))


def _why_unavailable(project: Project, no_history: GitError | None) -> str:
    if project.git_refusal:
        return f"git cannot read the repository: {project.git_refusal}"
    if no_history:
        return f"this shallow clone lacks the commit that recorded the baseline, and {no_history}"
    cure = f"Commit baselines with the code that they measured, or {RECORD_AGAIN}"
    if not project.has_git:
        cure = (
            "If this job got an archive because its image has no git, install git before the "
            f"checkout. Otherwise {RECORD_AGAIN}"
        )
    return f"the baseline is not committed, and pytest's cache has no copy of its code. {cure}"


def _code_digest(files: Listing) -> str:
    return digest({path: blob for path, blob in files.items() if not path.endswith(_PROSE)})
