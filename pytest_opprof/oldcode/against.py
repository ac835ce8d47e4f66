"""The other side that the --opprof-against flags name, and whether it differs from this one."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from msgspec.structs import replace
from packaging.specifiers import Specifier

from pytest_opprof.oldcode.cache import clone_at, pytest_cache
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError, find_commit, find_top, recorded_parents
from pytest_opprof.oldcode.packages import PackageError, provide_versions
from pytest_opprof.oldcode.project import Project, scan_below
from pytest_opprof.oldcode.side import Side
from pytest_opprof.options import Settings, base_on_github

_CHECKED: pytest.StashKey[Side] = pytest.StashKey()


def check_other_side(config: pytest.Config, settings: Settings) -> Side:
    """Raises UsageError if its files, its interpreter or its packages cannot be had."""
    if _CHECKED not in config.stash:
        config.stash[_CHECKED] = _check(config, settings)
    return config.stash[_CHECKED]


def _check(config: pytest.Config, settings: Settings) -> Side:
    cwd = config.invocation_params.dir
    python = None
    if (given := settings.against_python) is not None:
        # Not resolved: a virtual environment's python is a link, and its target is another python.
        python = shutil.which(cwd / os.path.expanduser(given)) or shutil.which(given)
        if python is None:
            raise pytest.UsageError(
                f"--opprof-against-python={given} is not a program; give the path of a python "
                "that has pytest-opprof installed"
            )
    side, versions = _resolve(settings.against, config, cwd), settings.against_packages
    try:
        provide_versions(pytest_cache(config), versions)
    except PackageError as error:
        raise pytest.UsageError(f"--opprof-against-package: {error}") from None
    python = python and os.path.abspath(python)
    return replace(side, python=python, packages=tuple(sorted(versions.items())))


def find_base(clone: Clone, ref: str) -> str:
    """The last commit that HEAD shares with the branch that it is to join. Raises GitError."""
    head, parents = clone.find("HEAD"), recorded_parents(clone, "HEAD")
    is_github_merge = os.environ.get("GITHUB_REF", "").endswith("/merge") and len(parents) == 2
    if is_github_merge and os.environ.get("GITHUB_SHA") == head and ref == base_on_github():
        return clone.find(parents[0])  # which the branch may have left behind by now
    if (base := clone.merge_base(head, clone.find(ref))) is None:
        raise GitError("it has no commit in common with HEAD")
    return base


def _resolve(target: str | None, config: pytest.Config, cwd: Path) -> Side:
    rootdir = config.rootpath
    try:
        top: Path | None = find_top(rootdir)
    except GitError as error:
        top, no_repository = None, str(error)
    rootdir = rootdir.resolve()
    if target is None:
        return Side(stands_for=str(top or rootdir))
    folder = (cwd / os.path.expanduser(target)).resolve()
    commit = find_commit(top, target) if top else None
    if folder.is_dir():
        if commit:
            raise pytest.UsageError(
                f"--opprof-against={target} is both a folder and a git ref; "
                f"write ./{target} or {target}^0"
            )
        whole_checkout = top is not None and (folder / rootdir.relative_to(top)).is_dir()
        return Side(folder=str(folder), stands_for=str(top if whole_checkout else rootdir))
    if top is None:
        raise pytest.UsageError(
            f"--opprof-against={target} is not a folder, and git cannot look it up: {no_repository}"
        )
    try:
        return Side(commit=clone_at(config, top).find(target), stands_for=str(top))
    except GitError as error:
        raise pytest.UsageError(
            f"--opprof-against={target}: no such folder or git ref here; {error}"
        ) from None


# Two builds of one version differ in where they came from, or in their files' hashes. Scripts are
# left out, since each holds the path of its own interpreter.
_DESCRIBE_PYTHON = """
import hashlib, pkgutil, sys
from importlib import metadata
print(sys.version)
# Packages can also be copied into an environment, and then have no metadata.
print(sorted(module.name for module in pkgutil.iter_modules(sys.path[1:])))
for one in sorted(metadata.distributions(), key=lambda one: one.metadata.get("Name", "")):
    files = [line for line in (one.read_text("RECORD") or "").splitlines() if line[:2] != ".."]
    print(one.metadata.get("Name"), hashlib.sha256(repr(sorted(files)).encode()).hexdigest())
"""


_EQUAL_SIDES = (
    "the two sides differ in nothing: they have the same files and packages, so only noise was "
    "compared. Name the commit or the version from before your change"
)


def warn_of_equal_sides(config: pytest.Config, side: Side, project: Project | None) -> list[str]:
    if _differs_in_nothing(config, side, project):
        return [_EQUAL_SIDES]
    return [
        f"this side has no module {name}, so its other version may have changed nothing. Check "
        "the name in --opprof-against-package"
        for name in provide_versions(pytest_cache(config), dict(side.packages))
        if name not in sys.modules and importlib.util.find_spec(name) is None
    ]


def _differs_in_nothing(config: pytest.Config, side: Side, project: Project | None) -> bool:
    """False also where that cannot be told."""
    with suppress(GitError, OSError, subprocess.CalledProcessError):
        return (
            all(_is_installed_release(*package) for package in side.packages)
            and _same_files(config, side, project)
            and (not side.python or _describe(side.python) == _describe(sys.executable))
        )
    return False


def _is_installed_release(name: str, version: str) -> bool:
    """A build from a folder or from git keeps the last release's number, whatever has changed."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        ours = metadata.distribution(name)
        from_index = ours.read_text("RECORD") and not ours.read_text("direct_url.json")
        return bool(from_index) and Specifier(f"=={version}").contains(ours.version, True)
    return False


def _same_files(config: pytest.Config, side: Side, project: Project | None) -> bool:
    if side.commit and project:
        return project.at(side.commit, clone_at(config, Path(project.root))) == project.files
    if side.folder is None or side.stands_for is None or side.stands_for == side.folder:
        return side.commit is None
    ours, theirs = scan_below(Path(side.stands_for)), scan_below(Path(side.folder))
    return bool(ours and theirs and ours.files == theirs.files)


def _describe(python: str) -> bytes:
    return subprocess.check_output([python, "-Ec", _DESCRIBE_PYTHON], stderr=subprocess.DEVNULL)
