"""Writes a commit's files into a folder. The work tree, index and stash are only read."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from pytest_opprof.git.reading import SUBMODULE_MODE, git, git_bytes


def unpack_as_repository(repository: Path, commit: str, folder: Path) -> None:
    """For code that looks for `.git` or asks for its commit. It must not find the user's."""
    unpack_commit(repository, commit, folder)
    hashes, common = git(repository, "rev-parse", "--show-object-format", "--git-common-dir").split(
        "\n"
    )
    git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
    own, theirs = folder / ".git", repository / common
    (own / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects"))  # only read
    if (theirs / "shallow").exists():
        shutil.copy(theirs / "shallow", own)
    tags = git_bytes(
        repository, "for-each-ref", "--format=update %(refname) %(objectname)", "refs/tags"
    )
    git_bytes(
        folder,
        "update-ref",
        "--no-deref",
        "--stdin",
        given=tags + f"update HEAD {commit}\n".encode(),
    )
    git(folder, "read-tree", commit)


def unpack_commit(repository: Path, commit: str, folder: Path) -> None:
    """Through an index of its own, because `git archive` would drop some files."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder.with_name(f"{folder.name}.opprof-index")
    git(repository, "read-tree", commit, index=index)
    git(repository, "checkout-index", "--all", f"--prefix={folder.as_posix()}/", index=index)
    entries = git(repository, "ls-files", "--stage", "-z", index=index).split("\0")
    index.unlink()
    for entry in entries:
        if entry.startswith(SUBMODULE_MODE):
            details, _, path = entry.partition("\t")
            if (repository / path / ".git").exists():
                unpack_commit(repository / path, details.split()[1], folder / path)


def place_in(scratch: Path, root: Path) -> Path:
    """Where to unpack: as deep as the work tree, so that no `../..` leads out of `scratch`."""
    return scratch / root.relative_to(root.anchor)


def make_real_folder(checkout: Path, folder: Path) -> None:
    """Replaces any link on the way there, since writing through it could reach the user's files."""
    for part in reversed([one for one in (folder, *folder.parents) if checkout in one.parents]):
        if part.is_symlink() or part.is_file():
            part.unlink()
        part.mkdir(exist_ok=True)
