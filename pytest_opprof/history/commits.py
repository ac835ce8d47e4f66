"""The way from one commit to another, and the versions of a folder's files along it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_opprof.oldcode.git import Place, git, git_bytes, git_entries


class CommitGraph:
    """The commits that one commit has and an earlier one lacks, each with its parents."""

    def __init__(self, parents: dict[str, list[str]]) -> None:
        self.parents = parents  # a commit comes after its parents

    def path(self, good: str, bad: str) -> list[str]:
        """Oldest first, by first parents wherever they lead to `good`. Empty if none does."""
        before: dict[str, str | None] = {good: None}
        for commit, parents in self.parents.items():
            if parent := next((parent for parent in parents if parent in before), None):
                before[commit] = parent
        path = [bad] if bad in before else []
        while path and (parent := before[path[-1]]):
            path.append(parent)
        return path[::-1]

    def brought_in(self, old: str, new: str) -> set[str]:
        return self._ancestry(new) - self._ancestry(old)

    def branch(self, tip: str, among: set[str]) -> list[str]:
        """Oldest first, from the commit at which the branch left the others."""
        path = [tip]
        while path[-1] in among and self.parents[path[-1]]:
            path.append(self.parents[path[-1]][0])
        return path[::-1]

    def _ancestry(self, commit: str) -> set[str]:
        found, pending = set(), [commit]
        while pending:
            if (one := pending.pop()) in self.parents and one not in found:
                found.add(one)
                pending += self.parents[one]
        return found


def read_graph(repository: Place, good: str, bad: str) -> CommitGraph:
    lines = git(repository, "rev-list", "--topo-order", "--reverse", "--parents", bad, f"^{good}")
    return CommitGraph({commit: parents for commit, *parents in map(str.split, lines.splitlines())})


def read_subject(repository: Place, commit: str) -> str:
    subject = git_bytes(repository, "log", "-1", "--encoding=UTF-8", "--format=%s", commit, "--")
    return subject.decode(errors="replace").strip()


_BLOBS_AT_ONCE = 1000  # some tens of megabytes of baselines
_REGULAR_FILE = "100"  # how its mode begins


class Revision(NamedTuple):
    commit: str
    date: str
    subject: str
    blobs: dict[str, str | None]  # by path below the top; None for a file that it deleted


def files_at(repository: Place, commit: str, folder: str) -> dict[str, str]:
    """Each file's blob, by its path below the top."""
    entries = git_entries(repository, "ls-tree", "-r", commit, "--", folder)
    found = ((*details.split(), path) for details, path in (e.split("\t", 1) for e in entries))
    return {path: blob for mode, _, blob, path in found if mode.startswith(_REGULAR_FILE)}


def revisions(repository: Path, folder: str) -> list[Revision]:
    """Oldest first, along HEAD's first parents: a merge brings its branch's changes at once."""
    options = ("--first-parent", "-m", "--reverse", "--root", "--raw", "--no-renames", "-z")
    output = git_bytes(
        repository,
        "log",
        *options,
        "--no-abbrev",
        "--no-color",
        "--encoding=UTF-8",
        "--format=%H %cs %s",
        "--",
        folder,
    )
    found: list[Revision] = []
    fields = iter(output.split(b"\0")[:-1])
    for field in fields:
        if (text := field.decode(errors="replace").lstrip("\n")).startswith(":"):
            _, mode, _, blob, _ = text.split()
            path = os.fsdecode(next(fields))
            found[-1].blobs[path] = blob if mode.startswith(_REGULAR_FILE) else None
        else:
            commit, date, subject = text.split(" ", 2)
            found.append(Revision(commit, date, subject, {}))
    return found


def read_blobs(repository: Place, blobs: Sequence[str]) -> Iterator[bytes]:
    """One that the clone lacks is empty."""
    for first in range(0, len(blobs), _BLOBS_AT_ONCE):
        names = "\n".join(blobs[first : first + _BLOBS_AT_ONCE]).encode() + b"\n"
        output = io.BytesIO(git_bytes(repository, "cat-file", "--batch", "--buffer", given=names))
        while header := output.readline().split():
            yield b"" if header[-1] == b"missing" else output.read(int(header[-1]) + 1)[:-1]
