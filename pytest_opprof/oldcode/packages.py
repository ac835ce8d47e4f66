"""Installs other versions of packages for the old side, into pytest's cache and nowhere else."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import filelock
from packaging.utils import canonicalize_name

from pytest_opprof.oldcode.cache import PACKAGES, Cache
from pytest_opprof.oldcode.installed import top_level_names
from pytest_opprof.options import PIN

#: Each module to import from another version, and the folder that holds it.
Overrides = dict[str, str]

_IMPORT = "import sys; names, *sys.path = sys.argv[1:]; [*map(__import__, names.split())]"
# Folders that many a wheel ships by mistake, and that would hide the project's own.
_STRAY = {"test", "tests", "testing", "benchmark", "benchmarks", "examples", "docs", "scripts"}


class PackageError(Exception):
    """A version cannot be installed or imported. The message says which, and what to do."""


def provide_versions(cache: Cache, versions: Mapping[str, str]) -> Overrides:
    if not versions:
        return {}
    pins = {name: f"{name}=={version}" for name, version in versions.items()}
    overrides: Overrides = {}
    for name, pin in pins.items():
        folder = _install(cache, pin)
        overrides |= dict.fromkeys(_import_names(name, folder), str(folder))
    command = [sys.executable, "-c", _IMPORT, " ".join(overrides), *overrides.values(), *sys.path]
    if why := _run(command):
        raise PackageError(
            f"{', '.join(pins.values())} cannot be imported here: {why}. Dependencies are not "
            "installed with it; give any that it needs as --opprof-against-package=NAME==VERSION"
        )
    return overrides


def _install(cache: Cache, pin: str) -> Path:
    if not PIN.fullmatch(pin):  # it may come from a baseline's file
        raise PackageError(f"{pin!r} is not a package's name and version")
    if (packages := cache(PACKAGES)) is None:
        raise PackageError(f"{pin} needs pytest's cache, which is read-only or switched off")
    try:
        home = packages / sys.implementation.cache_tag / pin.lower()
        home.mkdir(parents=True, exist_ok=True)
        home.touch()
        folder = home / "site-packages"  # by that name, its code is known to be a library's
        # A draft, so that an installation that was cut short is not found.
        with filelock.FileLock(home / "lock"), tempfile.TemporaryDirectory(dir=home) as scratch:
            if not folder.is_dir():
                draft = Path(scratch, folder.name)
                # Without dependencies, or nearly every package would bring a torch of its own.
                if why := _run([*_installer(), "--no-deps", "--target", str(draft), pin]):
                    raise PackageError(
                        f"{pin} could not be installed: {why}. Check the name and the version, "
                        "and that your package index has them"
                    )
                draft.rename(folder)
    except OSError as error:
        raise PackageError(f"{pin} could not be put into pytest's cache: {error}") from None
    return folder


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise PackageError("installing another version needs pip in this environment, or uv on PATH")


def _run(command: list[str]) -> str | None:
    """What went wrong, if anything."""
    # NVIDIA's images pin every package by a file of constraints, which is meant for their own.
    env = os.environ | dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT"), os.devnull)
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return None
    # The last error and what follows it, since uv and Python may wrap one over several lines.
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    errors = [n for n, line in enumerate(lines) if re.match(r"(?i)\W*[\w.]*error\b", line)]
    return " ".join(" ".join(lines[max(errors, default=0) :]).split())[:500].rstrip(".")


def _import_names(name: str, folder: Path) -> list[str]:
    """Its namesake if it has one, since many a wheel also ships a stray `tests` or `benchmarks`."""
    tops = {
        top
        for distribution in metadata.distributions(path=[str(folder)])
        for top in top_level_names(distribution)
    }
    names = sorted({top.partition(".")[0] for top in tops if not top.endswith((".libs", ".pth"))})
    namesakes = [one for one in names if canonicalize_name(one) == canonicalize_name(name)]
    return namesakes or [name for name in names if name not in _STRAY]
