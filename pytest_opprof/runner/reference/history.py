"""Finds the commit that last changed a measurement in a baseline's file.

People update with a dirty tree, then commit, rebase and squash, so a recorded HEAD would be wrong
or gone. The commit that brought the file in holds the code that was accepted with it.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytest_opprof.git.reading import GitError, git, git_bytes, git_entries
from pytest_opprof.model.record import Record
from pytest_opprof.store.format import CorruptBaseline, NewerBaseline, decode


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
