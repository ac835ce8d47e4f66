"""What is installed: copies of the project itself, and the packages whose code a step ran."""

from __future__ import annotations

import filecmp
import functools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname


class Copy(NamedTuple):
    path: Path  # an installed package's folder, or a module's file
    source: str  # where it came from, below the project's root
    stale: bool  # the source has changed since


def find_copies(root: Path, files: Collection[str], search_path: Iterable[str]) -> list[Copy]:
    inside: dict[str, list[str]] = defaultdict(list)  # the Python files of each folder or module
    for file in (file for file in files if file.endswith(".py")):
        for place in (file, *map(str, PurePosixPath(file).parents)):
            inside[place].append(file)
    named: dict[str, list[str]] = defaultdict(list)
    for place in inside:
        named[PurePosixPath(place).name].append(place)

    copies = []
    for folder in dict.fromkeys(Path(entry).resolve() for entry in search_path):
        is_source = folder.is_relative_to(root) and folder.relative_to(root).as_posix() in inside
        if is_source or not folder.is_dir():
            continue
        own = _built_from(root, folder)
        for name in (own | named.keys()) & set(os.listdir(folder)) - {"pytest_opprof"}:
            if root.is_relative_to(folder / name):
                continue
            # A build may give a folder another name, which only the metadata can vouch for.
            places = named.get(name) or list(inside)
            matches = (_match(folder / name, root, place, inside[place]) for place in places)
            equal, present, total, place = max(matches, default=(0, 0, 0, ""))
            if (name in own and present) or (equal and 2 * equal >= total):
                copies.append(Copy(folder / name, place, stale=equal < present))
            elif name in own and _holds_native_code(folder / name):
                copies.append(Copy(folder / name, min(named.get(name) or [name]), stale=False))
    return copies


def _holds_native_code(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files)


def stale_copy_notes(copies: Iterable[Copy], files_run: Collection[str]) -> list[str]:
    return [
        f"the step ran an installed copy of {copy.source} that lacks your latest edits; install "
        "it again, or with `pip install -e`"
        for copy in copies
        if copy.stale and any(Path(file).resolve().is_relative_to(copy.path) for file in files_run)
    ]


def find_stale_file(root: Path, copies: Iterable[Copy], files_run: Collection[str]) -> str | None:
    """One of the project's files, whose installed copy ran in its place and differs from it."""
    for copy in (copy for copy in copies if copy.stale):
        for file in sorted(Path(file).resolve() for file in files_run):
            if file.is_relative_to(copy.path):
                source = Path(copy.source, file.relative_to(copy.path))
                if (root / source).is_file() and not filecmp.cmp(
                    file, root / source, shallow=False
                ):
                    return source.as_posix()
    return None


def top_level_names(distribution: metadata.Distribution) -> set[str]:
    """Its folders and files. Read as text, since `files` takes a second for torch's."""
    record = distribution.read_text("RECORD") or ""
    names = {line.partition(",")[0].partition("/")[0] for line in record.splitlines()}
    if not names and distribution.read_text("METADATA"):  # not an egg-info beside the source
        listed = (distribution.read_text("top_level.txt") or "").split()
        names = {name + suffix for name in listed for suffix in ("", ".py")}
    return {name for name in names if name.partition(".")[0].isidentifier()} - {"__pycache__"}


def _built_from(root: Path, folder: Path) -> set[str]:
    names: set[str] = set()
    for distribution in metadata.distributions(path=[str(folder)]):
        with suppress(ValueError, KeyError):
            url = urlparse(json.loads(distribution.read_text("direct_url.json") or "")["url"])
            if url.scheme == "file" and Path(url2pathname(url.path)).resolve().is_relative_to(root):
                names |= top_level_names(distribution)
    return names


def _match(copy: Path, root: Path, place: str, files: list[str]) -> tuple[int, int, int, str]:
    """How many of a place's files the copy has unchanged, how many at all, and of how many."""
    pairs = [(root / file, copy / PurePosixPath(file).relative_to(place)) for file in files]
    # An empty __init__.py equals any other.
    pairs = [pair for pair in pairs if pair[0].is_file() and pair[0].stat().st_size]
    present = [pair for pair in pairs if pair[1].is_file()]
    equal = sum(filecmp.cmp(*pair, shallow=False) for pair in present)
    return equal, len(present), len(pairs), place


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
