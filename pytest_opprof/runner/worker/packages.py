"""The versions of the installed packages whose code a step ran."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from pytest_opprof.runner.reference.installed import top_level_names

# torch's version has a field of its own, and the others only carry the step.
_LEFT_OUT = {"torch", "pytest", "_pytest", "pluggy", "coverage", "pytest_opprof"}


class Packages:
    def __init__(self, own: Iterable[Path]) -> None:
        """`own` are the installed copies of the project itself."""
        self._own = set(own)
        self._installed_in = functools.cache(_installed_in)

    def behind(self, files: Iterable[str]) -> dict[str, str]:
        folders = {Path(entry).resolve() for entry in sys.path}
        versions = {}
        for path in {Path(file).resolve() for file in files if Path(file).is_absolute()}:
            top = next((one for one in (path, *path.parents) if one.parent in folders), None)
            if top and top not in self._own and top.name not in _LEFT_OUT:
                for distribution in self._installed_in(top.parent).get(top.name, ()):
                    versions[distribution.name] = _public(distribution.version)
        return dict(sorted(versions.items()))


def installed_version(name: str) -> str:
    """Empty if it is not installed."""
    try:
        return _public(metadata.version(name))
    except (metadata.PackageNotFoundError, ValueError):
        return ""


def _public(version: str) -> str:
    """Without a local part such as "+cpu", which differs between machines."""
    return version.partition("+")[0]


def _installed_in(folder: Path) -> dict[str, list[metadata.Distribution]]:
    by_name = defaultdict(list)
    for distribution in metadata.distributions(path=[str(folder)]):
        for name in top_level_names(distribution):
            by_name[name].append(distribution)
    return by_name
