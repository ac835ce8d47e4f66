"""Makes the other side import its own code.

An editable install, or a plain one, leads both sides to this checkout's code. The run would then
compare that code with itself and always pass.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import psutil
from msgspec import Struct

from pytest_opprof.oldcode.cache import BUILDS
from pytest_opprof.oldcode.checkout import Supplied

_OURS = Path(__file__).resolve().parents[1]
_INSTALLED = {"site-packages", "dist-packages", BUILDS}
_FOR_CHILDREN = Path(__file__).with_name("for_children")


class Roots(Struct, frozen=True):
    this: str
    other: str
    same_python: bool = True
    installed: dict[str, str] = {}  # each copy of the project's code, and its place in the project
    modules: frozenset[str] | None = None  # the project's own; any other is a build product
    changed_native_file: str | None = None
    overrides: dict[str, str] = {}  # the folder of each package that has another version there
    supplied: Supplied = Supplied()

    def counterpart(self, path: str | Path) -> Path | None:
        """The other side's version of one of this side's files; None for any other file."""
        relative = self.relative(path)
        return None if relative is None else Path(self.other, relative)

    def is_built(self, path: str) -> bool:
        relative = self.relative(path)
        return not (relative is None or self.modules is None or relative.as_posix() in self.modules)

    def relative(self, path: str | Path) -> Path | None:
        real = _real(os.path.abspath(path))
        # By text first, since every loaded module is asked about and paths compare slowly.
        if self.this == self.other or not str(real).startswith((self.this, *self.installed)):
            return None
        if real.is_relative_to(_OURS):
            return None
        this, other = Path(self.this), Path(self.other)
        for copy, source in self.installed.items():
            if real.is_relative_to(copy):
                return Path(source) / real.relative_to(copy)
        if not real.is_relative_to(this) or (
            real.is_relative_to(other) and other.is_relative_to(this)
        ):
            return None
        relative = real.relative_to(this)
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        if _INSTALLED & set(relative.parts) or any(
            real.is_relative_to(prefix) and not this.is_relative_to(prefix) for prefix in prefixes
        ):
            return None  # a virtual environment inside the checkout
        return relative

    def on_this_side(self, folder: str) -> list[str]:
        """The places that one of the other side's folders stands for."""
        places = {self.this: ".", **self.installed}
        return [
            str(place / Path(folder).relative_to(theirs))
            for place, source in places.items()
            if Path(folder).is_relative_to(theirs := Path(self.other, source))
        ]

    def translate(self, path: str) -> str:
        return str(self.counterpart(path) or path) if Path(path).is_absolute() else path


class Redirect:
    """An import finder that goes first, asks the others, and corrects their answer."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._checked: set[str] = set()
        self._found: list[tuple[str, bool]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Or an editable install, or the folder of the tests, would still give this side's version.
        folder = self._roots.overrides.get(name)
        if folder and (override := PathFinder.find_spec(name, [folder])) and override.has_location:
            return override
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None:
            return self._built_on_this_side(name, path)
        if not spec.has_location or spec.origin is None:
            if folders := spec.submodule_search_locations:  # a namespace package
                translated = [self._roots.translate(folder) for folder in folders]
                if translated != list(folders):
                    spec.submodule_search_locations = translated
            return spec
        if counterpart := self._roots.counterpart(spec.origin):
            if counterpart.is_file():
                return importlib.util.spec_from_file_location(name, counterpart)
            if moved := _in_checkout(name, self._roots.other):
                return moved
            if not self._roots.is_built(spec.origin):
                raise ModuleNotFoundError(f"No module named {name!r} in the old code", name=name)
        return spec

    def leak(self) -> str | None:
        """A module of this side's source that was imported all the same."""
        return next((what for what, built in self._from_this_side() if not built), None)

    def comes_too_late(self) -> bool:
        """Whether a module that should be the other side's has been imported already."""
        return bool(self._from_this_side() or self._roots.overrides.keys() & sys.modules.keys())

    def stale_build(self) -> str | None:
        """A build product of this side that was loaded, although its source has changed."""
        if not self._roots.changed_native_file:
            return None
        built = [what for what, built in self._from_this_side() if built]
        # Tools such as setuptools-scm write a version file, which has no native source.
        stale = (what for what in built if not what.endswith("version.py)"))
        return next(stale, None) or self._mapped_library() or self._roots.supplied.program

    def _mapped_library(self) -> str | None:
        """One that ctypes or another library has loaded. Only Linux and Windows say."""
        other, builds = self._roots.other + os.sep, self._roots.supplied.builds
        for region in getattr(psutil.Process(), "memory_maps", list)():
            copy = region.path.removeprefix(other).replace(os.sep, "/")
            is_library = re.search(r"\.(dll|pyd|so(\.\d+)*)$", copy)
            if is_library and (copy in builds or self._roots.is_built(region.path)):
                return str(Path(copy).name)
        return None

    def _from_this_side(self) -> list[tuple[str, bool]]:
        loaded = {
            name: getattr(sys.modules[name], "__dict__", {}).get("__file__")
            for name in sys.modules.keys() - self._checked
        }
        if ops := getattr(sys.modules.get("torch"), "ops", None):
            loaded |= {
                Path(f).name: f for f in ops.loaded_libraries if Path(f).name not in self._checked
            }
        other, builds = self._roots.other + os.sep, self._roots.supplied.builds
        for name, file in loaded.items():
            if not (isinstance(file, str) and os.path.isabs(file)):
                continue
            if place := self._roots.relative(file):
                self._found.append((f"{name} ({place.as_posix()})", self._roots.is_built(file)))
            elif (copy := file.removeprefix(other).replace(os.sep, "/")) in builds:
                self._found.append((f"{name} ({copy})", True))
        self._checked |= loaded.keys()
        return self._found

    def _built_on_this_side(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """For a checkout of the user's own, into which nothing is copied."""
        folders = [one for folder in path or sys.path for one in self._roots.on_this_side(folder)]
        spec = PathFinder.find_spec(name, folders)
        return spec if spec and spec.origin and self._roots.is_built(spec.origin) else None


def redirect_children(roots: Roots | None) -> None:
    """Does the same for any Python that a step starts. Without `roots` it only costs as much."""
    places = os.environ.get("OPPROF_CHILD_IMPORTS", "").splitlines()
    if roots and roots.this != roots.other:
        for this, source in {**roots.installed, roots.this: "."}.items():
            places += [this, str(Path(roots.other, source))]
    os.environ["OPPROF_CHILD_IMPORTS"] = "\n".join(places)
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(_FOR_CHILDREN), *given]))


@functools.cache
def _real(path: str) -> Path:
    """Each folder is resolved once, since torch alone has thousands of modules."""
    folder, name = os.path.split(path)
    return Path(path).resolve() if not name or os.path.islink(path) else _real(folder) / name


def _in_checkout(name: str, root: str) -> ModuleSpec | None:
    if "." in name:
        return None
    spec = PathFinder.find_spec(name, [str(Path(root, folder)) for folder in ("", "src", "python")])
    return spec if spec and spec.has_location else None
