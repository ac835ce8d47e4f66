"""Puts old code on disk, and tells the pool how to start it."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.machinery import all_suffixes
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_opprof.oldcode.against import check_other_side
from pytest_opprof.oldcode.baseline_code import BaselineCode
from pytest_opprof.oldcode.cache import claim_build_folder
from pytest_opprof.oldcode.checkout import Supplied, supply_checkout
from pytest_opprof.oldcode.git import GitError, place_in, unpack_as_repository
from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.oldcode.installed import Copy
from pytest_opprof.oldcode.packages import Overrides, PackageError, provide_versions
from pytest_opprof.oldcode.project import Listing, Project, changed_native_file, digest, scan_below
from pytest_opprof.options import Settings
from pytest_opprof.replicas.launch import describe_old_launch
from pytest_opprof.replicas.pool import THIS_SIDE, Pool

_OTHER_SIDE = "the other side"
# With pytest itself and this side's replica, that makes four processes.
_MOST_ALIVE = 2


class CannotRun(Exception):
    """The message says why."""


class OldSides:
    def __init__(
        self,
        config: pytest.Config,
        pool: Pool,
        project: Project | None,
        copies: Sequence[Copy],
        shared: Sequence[Path],
    ) -> None:
        self._shared = shared
        self._claims = ExitStack()
        config.add_cleanup(self._claims.close)
        self._config = config
        self._pool = pool
        self._project = project
        self._copies = copies
        self._recent: list[str] = []
        self._restored: dict[object, Overrides | PackageError] = {}

    def for_paired_run(self, settings: Settings) -> str:
        """The side's name in the pool. Raises UsageError."""
        against = check_other_side(self._config, settings)
        project, python = self._project, against.python
        if project is None or Path(project.root) != against.root:
            project = scan_below(against.root)
        theirs: Listing | None = None
        supplied = Supplied()
        try:
            folder = against.folder or place_in(self._pool.folder / "other", against.root)
            if against.commit:
                unpack_as_repository(against.root, against.commit, folder)
                has_git = project and project.has_git
                theirs = project.at(against.commit) if project and has_git else None
                files = project.files if project else {}
                supplied = self._supply(against.root, folder, files, with_copies=python is None)
            elif folder != against.root and (other := scan_below(folder)):
                theirs = other.files
        except (GitError, OSError) as error:
            raise pytest.UsageError(f"could not unpack {settings.against}: {error}") from None
        native = changed_native_file(theirs, project.files) if project and theirs else None
        roots = self._roots(against.root, folder, project, python)
        roots = replace(
            roots, changed_native_file=native, overrides=against.overrides, supplied=supplied
        )
        self._add(_OTHER_SIDE, roots, digest(theirs or (project.files if project else {})), python)
        return _OTHER_SIDE

    def restore(self, versions: Mapping[str, str]) -> Overrides | PackageError:
        """Installs a baseline's versions. Many tests ask for the same, so a failure is kept too."""
        if (key := frozenset(versions.items())) not in self._restored:
            try:
                self._restored[key] = provide_versions(self._config, versions)
            except PackageError as error:
                self._restored[key] = error
        return self._restored[key]

    def for_baseline(self, code: BaselineCode, overrides: Overrides) -> str:
        """The side's name in the pool. Raises CannotRun."""
        if (project := self._project) is None:
            raise CannotRun("this worker does not have the repository")
        root, side = Path(project.root), f"code {code.key} with {sorted(overrides.values())}"
        if side not in self._pool.launches:
            folder, supplied = (root, Supplied()) if code.same else self._unpack(code, project)
            roots = self._roots(root, folder, project)
            roots = replace(
                roots,
                changed_native_file=code.changed_native_file,
                overrides=overrides,
                supplied=supplied,
            )
            self._add(side, roots, code.key)
        self._recent = [side, *(one for one in self._recent if one != side)]
        self._pool.stop(lambda slot: slot[0] in self._recent[_MOST_ALIVE:])
        return side

    def _unpack(self, code: BaselineCode, project: Project) -> tuple[Path, Supplied]:
        root = Path(project.root)
        try:
            folder = place_in(Path(tempfile.mkdtemp(dir=self._pool.folder)), root)
            if code.snapshot:
                code.snapshot.unpack(root, folder)
            elif code.commit:
                unpack_as_repository(root, code.commit, folder)
            return folder, self._supply(root, folder, project.files, with_copies=True)
        except (GitError, OSError) as error:
            raise CannotRun(f"it could not be unpacked ({error})") from None

    def _supply(self, root: Path, folder: Path, files: Listing, *, with_copies: bool) -> Supplied:
        installed = {copy.path: copy.source for copy in self._copies if with_copies}
        return supply_checkout(root, folder, files, self._shared, installed)

    def _roots(
        self, root: Path, folder: Path, project: Project | None, python: str | None = None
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

    def _add(self, side: str, roots: Roots, code: str, python: str | None = None) -> None:
        """`code` is a digest of the side's files."""
        pool, identity = self._pool, ascii((code, sorted(roots.overrides.values()), python))
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        builds = claim_build_folder(self._config, key, self._claims) or pool.folder / key
        pool.launches[side] = describe_old_launch(
            pool.launches[THIS_SIDE], roots, self._config.rootpath, pool.folder, builds, python
        )
