"""Makes the other side import its own code.

An editable install, or a plain one, leads both sides to this checkout's code. The run would then
compare that code with itself and always pass.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from msgspec import Struct

_OURS = Path(__file__).resolve().parents[2]
_INSTALLED = {"site-packages", "dist-packages"}


class Roots(Struct, frozen=True):
    this: str
    other: str
    # An installed copy of the project is this side's only if both sides share an interpreter.
    same_python: bool = True

    def counterpart(self, path: str | Path) -> Path | None:
        """The other side's version of one of this checkout's files; None for any other file."""
        real, this, other = Path(path).resolve(), Path(self.this), Path(self.other)
        if this == other or not real.is_relative_to(this) or real.is_relative_to(_OURS):
            return None
        if real.is_relative_to(other) and other.is_relative_to(this):
            return None
        relative = real.relative_to(this)
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        if _INSTALLED & set(relative.parts) or any(
            real.is_relative_to(prefix) and not this.is_relative_to(prefix) for prefix in prefixes
        ):
            return None  # a virtual environment inside the checkout
        return other / relative

    def translate(self, path: str) -> str:
        return str(self.counterpart(path) or path) if Path(path).is_absolute() else path


class Redirect:
    """An import finder that goes first, asks the others, and corrects their answer."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._checked: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None:
            return None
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
            raise ModuleNotFoundError(f"No module named {name!r} on the other side", name=name)
        if path is None and self._is_installed_project(name, spec.origin):
            return _in_checkout(name, self._roots.other) or spec
        return spec

    def leak(self) -> str | None:
        """A module of this checkout that was imported all the same."""
        for name in sys.modules.keys() - self._checked:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and Path(file).is_absolute() and self._roots.counterpart(file):
                return f"{name} ({Path(file).resolve().relative_to(self._roots.this)})"
            self._checked.add(name)
        return None

    def _is_installed_project(self, name: str, origin: str) -> bool:
        roots = self._roots
        installed = bool(_INSTALLED & set(Path(origin).parts))
        differ = roots.same_python and roots.this != roots.other
        return installed and differ and _in_checkout(name, roots.this) is not None


def _in_checkout(name: str, root: str) -> ModuleSpec | None:
    if "." in name:
        return None
    spec = PathFinder.find_spec(name, [str(Path(root, folder)) for folder in ("", "src", "python")])
    return spec if spec and spec.has_location else None
