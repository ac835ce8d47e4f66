"""Which files make up the project, in the work tree or at a commit.

With git, those are the tracked files and any source that is neither tracked nor ignored. Without
it, they are the source files under pytest's rootdir. Anything else is data or a build product.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec import Struct

from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import SUBMODULE_MODE, GitError, find_top, git, git_entries

#: Each file's path below the project's root, and git's hash of its content.
Listing = dict[str, str]

LARGEST_SOURCE_BYTES = 1 << 20  # nobody writes a larger file by hand
_MOST_ENTRIES = 200_000  # to walk without git; about a second
_NATIVE = frozenset(
    {
        *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp"),
        *(".cu", ".cuh", ".ptx", ".hip", ".mm", ".metal", ".sycl", ".cl", ".S", ".s", ".asm"),
        *(".pyx", ".pxd", ".pxi", ".rs", ".f", ".f90"),
    }
)
_BUILD_FILE = re.compile(
    r"(.*/)?(setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|meson[._].*|Cargo\.(toml|lock)"
    r"|(GNU)?[Mm]akefile|BUILD(\.bazel)?|.*\.(mk|cmake|bzl))"
)
_NEVER_BUILT = (".py", ".pyi", ".md", ".rst")
_SOURCE = _NATIVE | {".py", ".toml", ".ini", ".cfg", ".yaml", ".yml"}
CACHES = frozenset({".git", "__pycache__", ".pytest_cache"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class TooManyFiles(Exception):
    pass


class Project(Struct):
    root: str
    has_git: bool
    outputs: list[str]  # our own files, and our folders of JSON files, below the root
    files: Listing  # in the work tree

    git_refusal: str | None = None  # why git could not read what looks like a repository

    def at(self, commit: str, clone: Clone) -> Listing:
        return _without(_committed(clone, commit), self.outputs)


def scan_project(rootdir: Path, outputs: Sequence[Path] = ()) -> Project:
    """Raises TooManyFiles."""
    rootdir = rootdir.resolve()
    top, refusal = _repository_of(rootdir)
    root = top or rootdir
    real = (path.resolve() for path in outputs)
    ours = [path.relative_to(root).as_posix() for path in real if path.is_relative_to(root)]
    files = _work_tree(root) if top else _hashed(root, _walk(root))
    return Project(str(root), top is not None, ours, _without(files, ours), refusal)


def scan_below(root: Path) -> Project | None:
    """The files below `root`, which need not be the top of a repository."""
    with suppress(TooManyFiles, GitError):
        project = scan_project(root)
        below = root.relative_to(project.root)
        paths = {Path(path): blob for path, blob in project.files.items()}
        files = {
            p.relative_to(below).as_posix(): b for p, b in paths.items() if p.is_relative_to(below)
        }
        return Project(str(root), project.has_git and not below.parts, [], files)
    return None


def digest(files: Listing) -> str:
    lines = "".join(f"{blob} {path}\0" for path, blob in sorted(files.items()))
    return hashlib.sha256(os.fsencode(lines)).hexdigest()[:16]


def native_files(files: Listing) -> Listing:
    """Those that decide what a build makes. A file beside native source may be a template."""
    paths = {path: PurePosixPath(path) for path in files}
    if not (folders := {path.parent for path in paths.values() if path.suffix in _NATIVE}):
        return {}
    folders.discard(PurePosixPath())
    return {
        name: files[name]
        for name, path in paths.items()
        if path.suffix in _NATIVE
        or _BUILD_FILE.fullmatch(name)
        or (path.parent in folders and path.suffix not in _NEVER_BUILT)
    }


def changed_native_file(old: Listing, new: Listing) -> str | None:
    """A file whose change makes this side's build products wrong for the old side."""
    changed = sorted({name for name, _ in native_files(old).items() ^ native_files(new).items()})
    return min(changed, key=lambda name: PurePosixPath(name).suffix not in _NATIVE, default=None)


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def _repository_of(rootdir: Path) -> tuple[Path | None, str | None]:
    """Its top, or git's refusal. Neither for a folder that is ignored, such as a copy in build/."""
    try:
        top = find_top(rootdir)
        seen = git(rootdir, "ls-files", "--cached", "--others", "--exclude-standard")
    except GitError as error:
        has_repository = any((folder / ".git").exists() for folder in (rootdir, *rootdir.parents))
        return None, str(error) if has_repository else None
    return top if seen else None, None


def _work_tree(root: Path) -> Listing:
    files: Listing = {}
    for entry in git_entries(root, "ls-files", "--stage"):
        details, _, path = entry.partition("\t")
        mode, blob, _ = details.split()
        if mode != SUBMODULE_MODE:
            files[path] = blob
        elif (root / path / ".git").exists():
            files |= _below(path, _work_tree(root / path))
    modified = [path for path in git_entries(root, "ls-files", "--modified") if path in files]
    for path in modified:
        files.pop(path, None)
    untracked = git_entries(root, "ls-files", "--others", "--exclude-standard")
    environments = tuple(
        f"{path.rpartition('/')[0]}/" for path in untracked if path.endswith("/pyvenv.cfg")
    )
    sources = (p for p in untracked if not p.startswith(environments) and _is_source(root, p))
    return files | _hashed(root, [*modified, *sources])


def _committed(clone: Clone, commit: str) -> Listing:
    files: Listing = {}
    for entry in git_entries(clone, "ls-tree", "-r", commit):
        details, _, path = entry.partition("\t")
        mode, _, blob = details.split()
        if mode != SUBMODULE_MODE:
            files[path] = blob
        elif submodule := clone.submodule(path, blob):
            files |= _below(path, _committed(submodule, blob))
    return files


def _walk(root: Path) -> Iterator[str]:
    entries = 0
    for folder, folders, names in os.walk(root):
        if (entries := entries + len(folders) + len(names)) > _MOST_ENTRIES:
            raise TooManyFiles(
                f"{root} holds over {_MOST_ENTRIES:,} files and no git repository; run `git init` "
                "and ignore the data"
            )
        below = Path(folder).relative_to(root)
        if below.parts and is_environment(Path(folder)):
            folders.clear()
            continue
        skipped = {*CACHES, "site-packages", "node_modules", *(() if below.parts else ["build"])}
        folders[:] = [name for name in folders if name not in skipped and name[0] != "."]
        paths = ((below / name).as_posix() for name in names)
        yield from (path for path in paths if _is_source(root, path))


def _is_source(root: Path, path: str) -> bool:
    if PurePosixPath(path).suffix not in _SOURCE or (root / path).is_symlink():
        return False
    return (root / path).is_file() and (root / path).stat().st_size <= LARGEST_SOURCE_BYTES


def _hashed(root: Path, paths: Iterable[str]) -> Listing:
    """Leaves out those that are gone or cannot be read."""
    files = {}
    for path in paths:
        try:
            with (root / path).open("rb") as file:
                header = b"blob %d\0" % os.fstat(file.fileno()).st_size
                files[path] = hashlib.file_digest(file, partial(hashlib.sha1, header)).hexdigest()
        except OSError:
            continue
    return files


def _below(folder: str, files: Listing) -> Listing:
    return {f"{folder}/{path}": blob for path, blob in files.items()}


def _without(files: Listing, outputs: Sequence[str]) -> Listing:
    folders = tuple(f"{output}/" for output in outputs)
    return {
        path: blob
        for path, blob in files.items()
        if path not in outputs
        and path.isprintable()  # a name that is not text cannot be sent to another process
        and not (path.startswith(folders) and path.endswith(".json"))
        and CACHES.isdisjoint(path.split("/"))
    }
