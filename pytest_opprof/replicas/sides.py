"""Puts a side's code on disk, and says how to start its replicas."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import all_suffixes
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from pytest_opprof.oldcode.cache import NATIVE, SNAPSHOTS, Cache, claim_build_folder, load_snapshot
from pytest_opprof.oldcode.checkout import Supplied, lay_over, share_paths, supply_checkout
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError
from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.oldcode.installed import Copy
from pytest_opprof.oldcode.native import Build, BuildError
from pytest_opprof.oldcode.packages import Overrides, PackageError, provide_versions
from pytest_opprof.oldcode.project import Listing, Project, changed_native_file, digest, scan_below
from pytest_opprof.oldcode.side import Side
from pytest_opprof.oldcode.unpacking import SharedFiles, place_in, unpack_as_repository
from pytest_opprof.replicas.launch import describe_old_launch
from pytest_opprof.replicas.pool import Launch, Pool

_MOST_WITH_REPLICAS = 2  # a replica holds the session's fixtures, which may be whole models
_MOST_KEPT = 12  # checkouts, each with an idle process that shares most of its memory


class CannotRun(Exception):
    """The message says why."""


class _Prepared(NamedTuple):
    launch: Launch
    home: Path | None  # holds its checkout, if that is ours
    claims: ExitStack


class Sides:
    def __init__(
        self,
        pool: Pool,
        project: Project | None,
        copies: Sequence[Copy],
        shared_paths: Sequence[Path],
        cache: Cache,
        clone_at: Callable[[Path], Clone],
        build: Build | None,
        most_kept: int = _MOST_KEPT,
    ) -> None:
        self._pool = pool
        self._project = project
        self._copies = copies
        self._shared_paths = shared_paths
        self._cache = cache
        self._clone_at = clone_at
        self._build = build
        self._failed: dict[Side, CannotRun] = {}
        self._most_kept = most_kept
        self._files = SharedFiles()
        self._prepared: dict[tuple[Side, Launch], _Prepared] = {}  # the last to be used comes last
        self._installed: dict[object, Overrides | PackageError] = {}

    def install(self, side: Side) -> Overrides | PackageError:
        """Many tests ask for the same packages, so a failure is kept too."""
        if side.packages not in self._installed:
            try:
                self._installed[side.packages] = provide_versions(self._cache, dict(side.packages))
            except PackageError as error:
                self._installed[side.packages] = error
        return self._installed[side.packages]

    def launch(self, side: Side, like: Launch, rootdir: Path | None) -> Launch:
        """`like` and `rootdir` are the work tree's. Raises CannotRun."""
        if side in self._failed:  # or each test would repeat a build that fails
            raise self._failed[side]
        try:
            prepared = self._prepared.pop((side, like), None) or self._prepare(side, like, rootdir)
        except (GitError, OSError, BuildError) as error:
            why = (
                str(error)
                if isinstance(error, BuildError)
                else f"it could not be unpacked: {error}"
            )
            raise self._failed.setdefault(side, CannotRun(why)) from None
        self._prepared[side, like] = prepared
        idle = [old.launch for old in self._prepared.values()][:-_MOST_WITH_REPLICAS]
        self._pool.stop(lambda seat: seat.launch in idle)
        for key in list(self._prepared)[: -self._most_kept]:
            self._drop(self._prepared.pop(key))
        return prepared.launch

    def close(self) -> None:
        for prepared in self._prepared.values():
            prepared.claims.close()

    def _drop(self, prepared: _Prepared) -> None:
        self._pool.retire(lambda launch: launch is prepared.launch)
        prepared.claims.close()
        if prepared.home:
            shutil.rmtree(prepared.home, ignore_errors=True)

    def _prepare(self, side: Side, like: Launch, rootdir: Path | None) -> _Prepared:
        project = self._project
        if side.stands_for and not (project and project.root == side.stands_for):
            project = scan_below(Path(side.stands_for))
        if not (where := side.stands_for or (project and project.root)):
            raise CannotRun("this worker does not have the repository")
        if isinstance(overrides := self.install(side), PackageError):
            raise CannotRun(str(overrides))

        root, ours = Path(where), project.files if project else {}
        home, supplied = None, Supplied()
        if side.commit or side.snapshot:
            home = Path(tempfile.mkdtemp(dir=self._pool.folder))
            theirs = self._unpack(side, root, project, folder := place_in(home, root))
            if self._build and changed_native_file(theirs, ours) and not side.python:
                self._build_in(self._build, folder, root, rootdir, theirs, side)
            installed = {copy.path: copy.source for copy in self._copies if not side.python}
            supplied = supply_checkout(
                root, folder, ours, self._shared_paths, installed, self._files
            )
        else:
            other = scan_below(folder) if (folder := Path(side.folder or root)) != root else None
            theirs = other.files if other else ours
        roots = replace(
            self._roots(root, folder, project, side.python),
            changed_native_file=changed_native_file(theirs, ours) if ours else None,
            overrides=overrides,
            supplied=supplied,
        )

        identity = ascii((digest(theirs), side.packages, side.python))
        key, claims = hashlib.sha256(identity.encode()).hexdigest()[:16], ExitStack()
        builds = claim_build_folder(self._cache, key, claims) or self._pool.folder / key
        if side.test_files and rootdir and like.start.files is not None:
            files = [*like.start.files, *(str(rootdir / file) for file in side.test_files)]
            like = dataclasses.replace(like, start=replace(like.start, files=sorted(set(files))))
        launch = describe_old_launch(like, roots, rootdir, self._pool.folder, builds, side.python)
        return _Prepared(launch, home, claims)

    def _build_in(
        self,
        build: Build,
        folder: Path,
        root: Path,
        rootdir: Path | None,
        files: Listing,
        side: Side,
    ) -> None:
        """The command runs where pytest's rootdir is."""
        below = rootdir.resolve().relative_to(root) if rootdir else Path()
        below = below if (folder / below).is_dir() else Path()
        name = f"commit {side.commit[:10]}" if side.commit else "the old code"
        cache = self._cache(NATIVE) or self._pool.folder / NATIVE
        share = functools.partial(share_paths, root, files, self._shared_paths)
        build.provide(folder, below, files, cache, name, share)

    def _unpack(self, side: Side, root: Path, project: Project | None, folder: Path) -> Listing:
        clone = self._clone_at(root)
        if side.commit:
            unpack_as_repository(clone, side.commit, folder, self._files)
            tests = (PurePosixPath(path) for path in side.todays if path.endswith(".py"))
            conftests = {str(up / "conftest.py") for test in tests for up in test.parents}
            lacking = [path for path in conftests if not (folder / path).exists()]
            lay_over(root, folder, [*side.todays, *(p for p in lacking if (root / p).exists())])
            if project and project.has_git:
                return project.at(side.commit, clone)
            return project.files if project else {}
        snapshots = self._cache(SNAPSHOTS)
        snapshot = load_snapshot(snapshots, side.snapshot or "") if snapshots else None
        if not (snapshot and project):
            raise CannotRun("its copy has gone from pytest's cache")
        snapshot.unpack(clone, folder, self._files)
        return snapshot.listing(project, clone)

    def _roots(
        self, root: Path, folder: Path, project: Project | None, python: str | None
    ) -> Roots:
        installed, modules = {}, None
        if project and self._project:
            importable = tuple(all_suffixes())
            modules = frozenset(path for path in project.files if path.endswith(importable))
            sources = {copy.path: Path(self._project.root, copy.source) for copy in self._copies}
            # Another interpreter's installed copy is the very code to compare with.
            installed = {
                str(path): source.relative_to(root).as_posix()
                for path, source in sources.items()
                if python is None and source.is_relative_to(root)
            }
        return Roots(str(root), str(folder), python is None, installed, modules)
