"""The other side that the --opprof-against flags name, and whether it differs from this one."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import Specifier

from pytest_opprof.oldcode.git import GitError, find_commit, find_top, how_to_fetch
from pytest_opprof.oldcode.packages import Overrides, PackageError, provide_versions
from pytest_opprof.oldcode.project import Project, scan_below
from pytest_opprof.options import Settings


@dataclass(frozen=True)
class Against:
    """The other side: a folder or a commit, which stands for this side's `root`."""

    root: Path
    folder: Path | None = None
    commit: str | None = None
    python: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    overrides: Overrides = field(default_factory=dict)


_CHECKED: pytest.StashKey[Against] = pytest.StashKey()


def check_other_side(config: pytest.Config, settings: Settings) -> Against:
    """Raises UsageError if its files, its interpreter or its packages cannot be had."""
    if _CHECKED not in config.stash:
        config.stash[_CHECKED] = _check(config, settings)
    return config.stash[_CHECKED]


def _check(config: pytest.Config, settings: Settings) -> Against:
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
    against, versions = _resolve(settings.against, config.rootpath, cwd), settings.against_packages
    try:
        overrides = provide_versions(config, versions)
    except PackageError as error:
        raise pytest.UsageError(f"--opprof-against-package: {error}") from None
    python = python and os.path.abspath(python)
    return replace(against, python=python, versions=versions, overrides=overrides)


def _resolve(target: str | None, rootdir: Path, cwd: Path) -> Against:
    try:
        top: Path | None = find_top(rootdir)
    except GitError as error:
        top, no_repository = None, str(error)
    rootdir = rootdir.resolve()
    if target is None:
        return Against(top or rootdir, top or rootdir)
    folder = (cwd / os.path.expanduser(target)).resolve()
    commit = find_commit(top, target) if top else None
    if folder.is_dir():
        if commit:
            raise pytest.UsageError(
                f"--opprof-against={target} is both a folder and a git ref; "
                f"write ./{target} or {target}^0"
            )
        whole_checkout = top is not None and (folder / rootdir.relative_to(top)).is_dir()
        return Against(top if top and whole_checkout else rootdir, folder)
    if top is None:
        raise pytest.UsageError(
            f"--opprof-against={target} is not a folder, and git cannot look it up: {no_repository}"
        )
    if commit is None:
        advice = how_to_fetch(top, target, "folder or git ref")
        raise pytest.UsageError(f"--opprof-against={target}: {advice}")
    return Against(top, commit=commit)


# Two builds of one version differ in where they came from, or in their files' hashes. Scripts are
# left out, since each holds the path of its own interpreter.
_DESCRIBE_PYTHON = """
import hashlib, sys
from importlib import metadata
print(sys.version)
for one in sorted(metadata.distributions(), key=lambda one: one.metadata.get("Name", "")):
    files = [line for line in (one.read_text("RECORD") or "").splitlines() if line[:2] != ".."]
    print(one.metadata.get("Name"), hashlib.sha256(repr(sorted(files)).encode()).hexdigest())
"""


_EQUAL_SIDES = (
    "the two sides differ in nothing: they have the same files and packages, so only noise was "
    "compared. Name the commit or the version from before your change"
)


def warn_of_equal_sides(against: Against, project: Project | None) -> list[str]:
    if _differs_in_nothing(against, project):
        return [_EQUAL_SIDES]
    return [
        f"this side has no module {name}, so its other version may have changed nothing. Check "
        "the name in --opprof-against-package"
        for name in against.overrides
        if name not in sys.modules and importlib.util.find_spec(name) is None
    ]


def _differs_in_nothing(against: Against, project: Project | None) -> bool:
    """False also where that cannot be told."""
    with suppress(GitError, OSError, subprocess.CalledProcessError):
        return (
            all(_is_installed_release(name, one) for name, one in against.versions.items())
            and _same_files(against, project)
            and (not against.python or _describe(against.python) == _describe(sys.executable))
        )
    return False


def _is_installed_release(name: str, version: str) -> bool:
    """A build from a folder or from git keeps the last release's number, whatever has changed."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        ours = metadata.distribution(name)
        from_index = ours.read_text("RECORD") and not ours.read_text("direct_url.json")
        return bool(from_index) and Specifier(f"=={version}").contains(ours.version, True)
    return False


def _same_files(against: Against, project: Project | None) -> bool:
    if against.folder is None:
        return bool(project and against.commit and project.at(against.commit) == project.files)
    if against.folder == against.root:
        return True
    ours, theirs = scan_below(against.root), scan_below(against.folder)
    return bool(ours and theirs and ours.files == theirs.files)


def _describe(python: str) -> bytes:
    return subprocess.check_output([python, "-c", _DESCRIBE_PYTHON], stderr=subprocess.DEVNULL)
