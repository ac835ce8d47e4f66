"""Gives a checkout of old code the data and build products that git does not hold.

Old code may write to or delete anything that it can reach, so it gets copies. Only the paths that
the user names are linked. A file that is too large to copy gets a placeholder: a link that leads to
nothing. The old code can list, replace and delete that, and we can tell if it tried to read it.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePosixPath

import pytest
from msgspec import Struct

from pytest_opprof.oldcode.project import CACHES, LARGEST_SOURCE_BYTES, is_environment
from pytest_opprof.oldcode.unpacking import SharedFiles, make_link, make_real_folder

_MOST_BYTES = 128 << 20  # of data in all, which is copied in a fraction of a second
_LEAST_FILE_BYTES = 16 << 10  # making a file takes about as long as copying this much
_MOST_ENTRIES = _MOST_BYTES // _LEAST_FILE_BYTES  # a folder with more could never fit
_CANARY = "opprof-canary"  # a placeholder that only a sweep of the whole project looks at
_BUILD_PRODUCT = re.compile(r"\.(py|pyd|dll|dylib|so(\.\d+)*)$")
SHARING_ADVICE = (
    "If the old code only reads it, add it to opprof_shared_paths in pytest's configuration"
)


class Supplied(Struct, frozen=True):
    """By their paths in the checkout."""

    builds: frozenset[str] = frozenset()
    placeholders: tuple[str, ...] = ()
    program: str | None = None  # one that was built, and that a step could start unnoticed


def supply_checkout(
    root: Path,
    checkout: Path,
    files: Collection[str],
    shared: Iterable[Path],
    installed: Mapping[Path, str],
    copies: SharedFiles,
) -> Supplied:
    """`files` are the project's own today. `installed` has each installed copy and its source.

    Without its build products, the old side could fall back on slower code, and any change would
    look like a gain.
    """
    supplier = _Supplier(root, checkout, files)
    supplier.redirect_links()
    for path in shared:
        supplier.link(path)
    for copy, source in {**installed, root: "."}.items():
        supplier.plan_what_git_lacks(copy, checkout / source)
    supplier.plan_neighbours()
    return supplier.copy(copies)


def share_paths(root: Path, files: Collection[str], shared: Iterable[Path], checkout: Path) -> None:
    """For a build, which must not find today's products. It reaches only what the user names."""
    supplier = _Supplier(root, checkout, files)
    supplier.redirect_links()
    for path in shared:
        if path.is_relative_to(root):
            supplier.link(path)


class _Supplier:
    def __init__(self, root: Path, checkout: Path, files: Collection[str]) -> None:
        self._root = root
        self._checkout = checkout
        self._files = {checkout / path for path in files}
        self._folders = {checkout / up for path in files for up in PurePosixPath(path).parents}
        self._outward: dict[Path, Path] = {}  # committed links that leave the project, by place
        self._planned: dict[Path, Path | None] = {}  # each place's source; None is a placeholder

    def redirect_links(self) -> None:
        """A committed link must lead neither to the work tree nor to anything outside it."""
        for folder, folders, names in os.walk(self._checkout):
            for link in filter(Path.is_symlink, (Path(folder, one) for one in folders + names)):
                meant = self._root / link.parent.relative_to(self._checkout) / link.readlink()
                if link.readlink().is_absolute() or not _normal(meant).is_relative_to(self._root):
                    link.unlink()
                    self._outward[link] = Path(os.path.realpath(meant))

    def link(self, source: Path) -> None:
        place = self._place_of(source)
        if place in self._folders or (place.is_dir() and not place.is_symlink()):
            for child in source.iterdir() if source.is_dir() else ():
                self.link(child)  # the project's own files in it stay the old ones
        elif source.exists() and source.name not in CACHES and not os.path.lexists(place):
            is_source = place in self._files and not source.is_symlink()
            if not is_source and not any(map(Path.is_symlink, place.parents)):
                place.parent.mkdir(parents=True, exist_ok=True)
                make_link(place, source)

    def plan_what_git_lacks(self, folder: Path, place: Path) -> None:
        if not (folder.is_dir() and place.is_dir()) or place.is_symlink():
            return
        for source in folder.iterdir():
            child = place / source.name
            if child in self._folders or child.is_dir():
                self.plan_what_git_lacks(source, child)
            elif child not in self._files and child not in self._outward:
                self._plan(source, child)

    def plan_neighbours(self) -> None:
        """Such as `../data`. They are never copied, since they could be anything."""
        with suppress(OSError):
            for source in islice(self._root.parent.iterdir(), _MOST_ENTRIES):
                if not os.path.lexists(place := self._place_of(source)):
                    self._planned[place] = None

    def copy(self, copies: SharedFiles) -> Supplied:
        for place, outside in self._outward.items():
            self._plan(outside, place)
        sizes = {place: _cost_bytes(source) for place, source in self._planned.items()}
        left_bytes, builds, left_out = _MOST_BYTES, [], []
        for place in sorted(sizes, key=sizes.__getitem__):
            source = self._planned[place]
            make_real_folder(self._checkout, place.parent)
            left_bytes -= sizes[place]
            if source and source.is_dir():
                place.mkdir(exist_ok=True)
            elif source and left_bytes >= 0 and os.access(source, os.R_OK):
                is_large = source.stat().st_size > LARGEST_SOURCE_BYTES
                if not (is_large and copies.link(source, place)):
                    shutil.copy2(source, place)
                    copies.offer(source, place)
                builds += [place] if _BUILD_PRODUCT.search(place.name) else []
            else:
                left_out.append(place)
        if any(self._checkout in place.parents for place in left_out):
            left_out.append(self._checkout / _CANARY)
        self._make_placeholders(left_out)
        programs = self._names([place for place in sizes if _is_program(place)])
        return Supplied(
            frozenset(self._names(builds)),
            tuple(self._names(left_out)),
            min(programs, default=None),
        )

    def _make_placeholders(self, places: list[Path]) -> None:
        """Each leads to where the old code may write in its place."""
        written = Path(tempfile.mkdtemp(prefix=".opprof-", dir=self._checkout.parent))
        for number, place in enumerate(places):
            if os.path.isdir(self._root / os.path.relpath(place, self._checkout)):
                (written / str(number)).mkdir()
            with suppress(OSError):  # Windows may allow no links, and the file is then absent
                place.symlink_to(written / str(number))

    def _names(self, places: list[Path]) -> Iterator[str]:
        names = (Path(os.path.relpath(place, self._checkout)).as_posix() for place in places)
        return filter(str.isprintable, names)  # any other cannot be sent to another process

    def _plan(self, source: Path, place: Path) -> None:
        found = dict(islice(self._walk(source, place), _MOST_ENTRIES + 1))
        for path, its_source in ({place: None} if len(found) > _MOST_ENTRIES else found).items():
            self._planned.setdefault(path, its_source)  # an installed copy's comes first

    def _walk(self, source: Path, place: Path) -> Iterator[tuple[Path, Path | None]]:
        real = Path(os.path.realpath(source))
        unwanted = source.name in CACHES or is_environment(source)
        if unwanted or place.is_symlink() or self._checkout.is_relative_to(real):
            return
        is_link = source.is_symlink() or place in self._outward
        if is_link and real.is_relative_to(self._root) and self._place_of(real) != place:
            make_real_folder(self._checkout, place.parent)
            make_link(place, self._place_of(real))  # a copy could bring the new code along
        elif source.is_file() and not place.exists():
            yield place, source
        elif source.is_dir() and not os.access(source, os.R_OK):
            yield place, None
        elif source.is_dir():
            yield place, source
            with os.scandir(source) as entries:
                for entry in entries:
                    yield from self._walk(Path(entry), place / entry.name)

    def _place_of(self, source: Path) -> Path:
        return _normal(self._checkout / os.path.relpath(source, self._root))


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _is_program(path: Path) -> bool:
    if path.suffix not in ("", ".exe") or "CMakeFiles" in path.parts or path.is_symlink():
        return False
    with suppress(OSError), path.open("rb") as file:
        return os.access(path, os.X_OK) and file.read(2) != b"#!"
    return False


def _cost_bytes(source: Path | None) -> int:
    if source is None or source.is_dir() or _BUILD_PRODUCT.search(source.name):
        return 0
    return max(source.stat().st_size, _LEAST_FILE_BYTES)


def lay_over(root: Path, checkout: Path, paths: Iterable[str]) -> None:
    """Replaces these files and folders of the checkout by today's."""
    for path in paths:
        source, target = root / path, checkout / path
        make_real_folder(checkout, target.parent)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)  # a link would be written through
        if source.is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, target, symlinks=True, ignore=ignore)
        elif source.exists():
            shutil.copy(source, target)


class PlaceholderWatch:
    """A pytest plugin that notices when the code in a checkout looks for a file that it lacks.

    Code that falls back on something slower raises nothing. But following a link sets its access
    time, whichever library or process does it.
    """

    def __init__(self, checkout: Path, supplied: Supplied) -> None:
        #: Kept for later tests, which may share a fixture or a module with the one that missed it.
        self.missed: str | None = None
        names = supplied.placeholders if os.utime in os.supports_follow_symlinks else ()
        self._links = {name: checkout / name for name in names}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if not isinstance(collector, pytest.Module):  # pytest itself looks at a folder's entries
            return (yield)
        with self._watching():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._watching():
            return (yield)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        for link in filter(Path.is_symlink, self._links.values()):
            os.utime(link, (0, 0), follow_symlinks=False)
        yield
        looked_at = [name for name, link in self._links.items() if _was_followed_in_vain(link)]
        if looked_at and _CANARY not in looked_at:
            self.missed = self.missed or looked_at[0]


def _was_followed_in_vain(link: Path) -> bool:
    if not (link.is_symlink() and link.lstat().st_atime):
        return False
    return not any(link.iterdir()) if link.is_dir() else not link.exists()  # else it was written


def describe_miss(name: str) -> str:
    why = "which is too large to copy, or outside the project"
    return f"looked for {name}, {why}. {SHARING_ADVICE}"
