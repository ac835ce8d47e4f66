"""Unpacks commits outside the user's repository."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import SUBMODULE_MODE, git, git_bytes, git_entries

_LINK_MODE = "120000"
_LFS_POINTER = b"version https://git-lfs"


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


def unpack_as_repository(clone: Clone, commit: str, folder: Path, shared: SharedFiles) -> None:
    """For code that looks for `.git` or asks for its commit. It must not find the user's."""
    _unpack(clone, commit, folder, shared)
    hashes = git(clone.root, "rev-parse", "--show-object-format")
    git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
    objects = "\n".join(map(str, clone.object_folders))  # which are only read
    (folder / ".git/objects/info/alternates").write_bytes(os.fsencode(objects))
    if clone.shallow_file.exists():
        shutil.copy(clone.shallow_file, folder / ".git/shallow")
    tags = git_bytes(
        clone.root, "for-each-ref", "--format=update %(refname) %(objectname)", "refs/tags"
    )
    git_bytes(
        folder,
        "update-ref",
        "--no-deref",
        "--stdin",
        given=tags + f"update HEAD {commit}\n".encode(),
    )
    git(folder, "read-tree", commit)


def _unpack(clone: Clone, commit: str, folder: Path, shared: SharedFiles) -> None:
    """Through an index of its own, because `git archive` would drop some files."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder.with_name(f"{folder.name}.opprof-index")
    git(clone, "read-tree", commit, index=index)
    files, submodules, wanted = {}, {}, _sparse_paths(clone, index)
    for entry in git_entries(clone, "ls-files", "--stage", index=index):
        details, _, path = entry.partition("\t")
        mode, blob, _ = details.split()
        if mode == SUBMODULE_MODE:
            submodules[path] = blob
        elif (wanted is None or path in wanted) and not shared.link((mode, blob), folder / path):
            files[path] = mode, blob
    clone.fetch_files(commit, {blob for _, blob in files.values()})
    listed = os.fsencode("".join(f"{path}\0" for path in (*files, *submodules)))
    settings, variables = _for_large_files(clone, listed)
    command = *settings, "checkout-index", "-z", "--stdin", f"--prefix={folder.as_posix()}/"
    git_bytes(clone, *command, index=index, given=listed, variables=variables)
    index.unlink()
    for path, (mode, blob) in files.items():
        if mode != _LINK_MODE:
            shared.offer((mode, blob), folder / path)
    for path, its_commit in submodules.items():
        if submodule := clone.submodule(path, its_commit):
            _unpack(submodule, its_commit, folder / path, shared)


def _sparse_paths(clone: Clone, index: Path) -> set[str] | None:
    """Those of the index that a sparse work tree would hold. None if it is not sparse."""
    marked = git_entries(clone.root, "ls-files", "-t")
    left_out = {entry[2:] for entry in marked if entry[0] == "S"}
    patterns = clone.root / git(clone.root, "rev-parse", "--git-path", "info/sparse-checkout")
    if not (left_out and patterns.exists()):
        return None
    options = "--cached", "--ignored", f"--exclude-from={patterns}"
    return set(git_entries(clone, "ls-files", *options, index=index)) - left_out


def _for_large_files(clone: Clone, listed: bytes) -> tuple[list[str], dict[str, str]]:
    """git-lfs downloads only if the work tree has contents, and then not into the user's .git."""
    fields = git_bytes(clone, "check-attr", "-z", "--stdin", "filter", given=listed).split(b"\0")
    paths = (os.fsdecode(fields[at - 2]) for at in range(2, len(fields), 3) if fields[at] == b"lfs")
    if not (large := [clone.root / path for path in paths]):
        return [], {}
    todays = [path for path in large if path.is_file()]
    if todays and all(map(_is_pointer, todays)):
        return [], {"GIT_LFS_SKIP_SMUDGE": "1"}
    # It looks for objects beside each of these folders before it downloads any.
    objects = os.pathsep.join(map(str, clone.object_folders))
    storage = ["-c", f"lfs.storage={scratch / 'lfs'}"] if (scratch := clone.scratch) else []
    return storage, {"GIT_ALTERNATE_OBJECT_DIRECTORIES": objects}


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def make_link(place: Path, source: Path) -> None:
    """Windows allows symbolic links only with a privilege. A copy then serves as well."""
    try:
        place.symlink_to(source)
    except OSError:
        if source.is_dir():
            shutil.copytree(source, place)
        elif source.exists():
            shutil.copy2(source, place)


def place_in(scratch: Path, root: Path) -> Path:
    """Where to unpack: as deep as the work tree, so that no `../..` leads out of `scratch`."""
    return scratch / root.relative_to(root.anchor)


def make_real_folder(checkout: Path, folder: Path) -> None:
    """Replaces any link on the way there, since writing through it could reach the user's files."""
    for part in reversed([path for path in (folder, *folder.parents) if checkout in path.parents]):
        if part.is_symlink() or part.is_file():
            part.unlink()
        part.mkdir(exist_ok=True)
