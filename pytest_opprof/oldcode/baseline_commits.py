"""Finds the commit that brought a baseline in, with a few calls of git for a whole run."""

from __future__ import annotations

import functools
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytest_opprof.baselines.folder import baseline_path
from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode
from pytest_opprof.model.record import Record
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError, git, git_bytes, git_entries, recorded_parents


class Change(NamedTuple):
    commit: str
    time_s: int
    cut_off: bool  # a shallow clone begins here, and so seems to add every file
    parent: str | None
    code: str | None  # the digest that the measurement had then
    test: str  # and its test's id


class BaselineCommits:
    def __init__(self, clone: Clone, folder: Path) -> None:
        """`folder` holds the baselines."""
        self._clone = clone
        self._folder = folder
        self._log = functools.cache(self._log_once)
        self._blobs = functools.cache(self._blobs_once)
        self._fetch = functools.cache(self._fetch_once)
        self._deleted = functools.cache(self._deleted_once)
        self._describe = functools.cache(self._describe_once)

    def last_change(self, file: Path, test: str, record: Record) -> Change | None:
        """None if that measurement, as it is now, has not been committed.

        `test` is the id in the file, which is the old one after a baseline was carried over.
        """
        if not file.is_relative_to(self._clone.root):
            return None
        machine = self._folder / file.relative_to(self._folder).parts[0]
        self._clone.fetch_folders(commit := "HEAD")
        for place in (file, machine / baseline_path(test)):
            path = place.relative_to(self._clone.root).as_posix()
            if then := self._same_recording(record, commit, path):
                break
        else:
            return None
        while True:
            commit = self._commit_of(commit, path)
            time_s, parents, cut_off = self._describe(commit)
            same = (
                (parent, earlier, found)
                for parent in parents
                for earlier in self._earlier_paths(parent, commit, path)
                if (found := self._same_recording(record, parent, earlier))
            )
            if (before := next(same, None)) is None:
                return Change(commit, time_s, cut_off, next(iter(parents), None), *then)
            # That commit only moved or reformatted the file, or changed another measurement in it.
            commit, path, then = before

    def deepen(self) -> bool:
        """Raises GitError."""
        self._log.cache_clear()
        self._describe.cache_clear()
        return self._clone.deepen("HEAD")

    def _commit_of(self, start: str, path: str) -> str:
        """The last one that changed the file."""
        known = self._log().get((path, self._blob(start, path))) if start == "HEAD" else None
        # Not --first-parent: a branch that merges a new baseline would name its own merge.
        return known or git(self._clone, "log", "-1", "--format=%H", start, "--", path)

    def _log_once(self) -> dict[tuple[str, str | None], str]:
        """The commit that wrote each version of each baseline, where only one did."""
        options = "--format=%H", "--raw", "--no-abbrev", "--no-renames"
        entries = iter(git_entries(self._clone, "log", *options, "--", str(self._folder)))
        found: dict[tuple[str, str | None], str] = {}
        commit = ""
        for entry in map(str.strip, entries):
            if entry.startswith(":"):
                version = next(entries), entry.split()[3]
                found[version] = "" if version in found else commit
            else:
                commit = entry
        return found

    def _blobs_once(self, commit: str) -> dict[str, str]:
        entries = git_entries(self._clone, "ls-tree", "-r", commit, "--", str(self._folder))
        return {entry.partition("\t")[2]: entry.split()[2] for entry in entries}

    def _blob(self, commit: str, path: str) -> str | None:
        with suppress(GitError):  # such as in a repository without commits
            if (self._clone.root / path).is_relative_to(self._folder):
                return self._blobs(commit).get(path)
            return git(self._clone, "rev-parse", "--verify", f"{commit}:{path}")
        return None

    def _describe_once(self, commit: str) -> tuple[int, list[str], bool]:
        time_s, *parents = git(self._clone, "log", "-1", "--format=%ct %P", commit).split()
        return int(time_s), parents, not parents and bool(recorded_parents(self._clone, commit))

    def _deleted_once(self, parent: str, commit: str) -> dict[str, str]:
        options = ("-r", "--no-renames", "--diff-filter=D")
        entries = git_entries(self._clone, "diff-tree", *options, parent, commit)
        return {path: how.split()[2] for how, path in zip(entries[::2], entries[1::2], strict=True)}

    def _earlier_paths(self, parent: str, commit: str, path: str) -> list[str]:
        """Where it may have been: under the same name, or with the very same bytes under any."""
        name = PurePosixPath(path).name
        moved = (
            old
            for old, blob in self._deleted(parent, commit).items()
            if PurePosixPath(old).name == name or blob == self._blob(commit, path)
        )
        return [path, *moved]

    def _same_recording(
        self, record: Record, commit: str, path: str
    ) -> tuple[str | None, str] | None:
        """Its digest and its test's id there."""
        if blob := self._blob(commit, path):
            self._fetch(commit, None if blob in self._blobs(commit).values() else blob)
            with suppress(GitError, CorruptBaseline, NewerBaseline):
                baseline = decode(git_bytes(self._clone, "cat-file", "blob", blob))
                same = (old for old in baseline.measurements if _identity(old) == _identity(record))
                return next(((old.code, baseline.test) for old in same), None)
        return None

    def _fetch_once(self, commit: str, elsewhere: str | None) -> None:
        """All its baselines together, since other tests will ask for theirs."""
        self._clone.fetch_files(commit, [elsewhere] if elsewhere else self._blobs(commit).values())


def _identity(record: Record) -> object:
    """What no rewriting of the file changes. No two recordings have the same times."""
    untimed = None if record.samples else record.code
    return record.slot, record.environment, record.work.counts, record.samples, untimed
