"""Unpacks commits outside the user's repository."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pytest_opprof.oldcode.git import SUBMODULE_MODE, git, git_bytes

_LINK_MODE = "120000"


class SharedFiles:
    """Lets one run's checkouts share equal files by hard links. No link leads to a user's file."""

    def __init__(self) -> None:
        self._places: dict[object, list[tuple[Path, tuple[int, int]]]] = {}

    def link(self, content: object, place: Path) -> bool:
        """False unless a checkout has a file of that content, as it was written."""
        for source, state in self._places.get(content, ()):
            with suppress(OSError):
                if _state(source) == state:
                    place.parent.mkdir(parents=True, exist_ok=True)
                    place.hardlink_to(source)
                    self.offer(content, place)
                    return True
        return False

    def offer(self, content: object, place: Path) -> None:
        # Builds rewrite some Python files in place, such as one that holds the version.
        if place.suffix != ".py":
            with suppress(OSError):
                self._places.setdefault(content, []).insert(0, (place, _state(place)))
                del self._places[content][2:]  # a bisection keeps two checkouts


def _state(path: Path) -> tuple[int, int]:
    found = path.lstat()
    return found.st_size, found.st_mtime_ns


def unpack_as_repository(repository: Path, commit: str, folder: Path, shared: SharedFiles) -> None:
    """For code that looks for `.git` or asks for its commit. It must not find the user's."""
    _unpack(repository, commit, folder, shared)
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


def _unpack(repository: Path, commit: str, folder: Path, shared: SharedFiles) -> None:
    """Through an index of its own, because `git archive` would drop some files."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder.with_name(f"{folder.name}.opprof-index")
    git(repository, "read-tree", commit, index=index)
    files, submodules = {}, {}
    for entry in git(repository, "ls-files", "--stage", "-z", index=index).split("\0")[:-1]:
        details, _, path = entry.partition("\t")
        mode, blob, _ = details.split()
        if mode == SUBMODULE_MODE:
            submodules[path] = blob
        elif not shared.link((mode, blob), folder / path):
            files[path] = mode, blob
    listed = os.fsencode("".join(f"{path}\0" for path in (*files, *submodules)))
    options = "-z", "--stdin", f"--prefix={folder.as_posix()}/"
    git_bytes(repository, "checkout-index", *options, index=index, given=listed)
    index.unlink()
    for path, (mode, blob) in files.items():
        if mode != _LINK_MODE:
            shared.offer((mode, blob), folder / path)
    for path, its_commit in submodules.items():
        if (repository / path / ".git").exists():
            _unpack(repository / path, its_commit, folder / path, shared)


def place_in(scratch: Path, root: Path) -> Path:
    """Where to unpack: as deep as the work tree, so that no `../..` leads out of `scratch`."""
    return scratch / root.relative_to(root.anchor)


def make_real_folder(checkout: Path, folder: Path) -> None:
    """Replaces any link on the way there, since writing through it could reach the user's files."""
    for part in reversed([one for one in (folder, *folder.parents) if checkout in one.parents]):
        if part.is_symlink() or part.is_file():
            part.unlink()
        part.mkdir(exist_ok=True)
