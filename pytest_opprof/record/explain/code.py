"""Tells the user's files from libraries, and names places in them."""

from __future__ import annotations

import enum
import linecache
import os
import re
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import CodeType

import torch

from pytest_opprof.trace.sites import Place

_MOST_CODE_CHARS = 160
_COMPREHENSION = re.compile(r"(\.<locals>)?\.<(genexpr|listcomp|dictcomp|setcomp)>")
_OURS = Path(__file__).parents[2]
_TORCH = Path(torch.__file__).parent
_STANDARD = Path(sysconfig.get_path("stdlib"))
_INSTALLED = ("site-packages", "dist-packages")
_HARNESS = ("_pytest", "pluggy", "pytest")


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package
    STANDARD = enum.auto()  # Python's own, or generated
    TORCH = enum.auto()
    HARNESS = enum.auto()  # pytest, or this plugin


class UserCode:
    def __init__(self, root: Path, installed: Mapping[Path, Path] | None = None) -> None:
        """`installed` leads from each installed copy of the project's code to its source."""
        self._root = root
        self._installed = installed or {}
        self._files: dict[str, tuple[Owner, str]] = {}

    def owner(self, filename: str) -> Owner:
        return self._describe(filename)[0]

    def can_be_blamed(self, filename: str) -> bool:
        """torch and Python only do what a project or a package has asked of them."""
        return self.owner(filename) in (Owner.USER, Owner.LIBRARY)

    def place(self, filename: str, line: int) -> Place:
        text = linecache.getline(filename, line).strip()[:_MOST_CODE_CHARS]
        source = f"{self._describe(filename)[1]}:{line}"
        return Place(source.encode(errors="replace").decode(), text)

    def _describe(self, filename: str) -> tuple[Owner, str]:
        if (found := self._files.get(filename)) is None:
            linecache.checkcache(filename)
            found = self._files[filename] = self._look_up(filename)
        return found

    def _look_up(self, filename: str) -> tuple[Owner, str]:
        """A name has no part that depends on the machine, since it goes into baselines."""
        if filename.startswith("<"):  # generated or frozen
            return Owner.STANDARD, filename
        path = Path(os.path.abspath(filename))
        if path.is_relative_to(_OURS):
            return Owner.HARNESS, path.name
        for copy, source in self._installed.items():
            if (real := path.resolve()).is_relative_to(copy):
                path = source / real.relative_to(copy)
        if path.is_relative_to(_TORCH):
            return Owner.TORCH, path.relative_to(_TORCH.parent).as_posix()
        for depth, part in reversed(list(enumerate(path.parts[:-1]))):
            if part in _INSTALLED:
                inside = path.parts[depth + 1 :]
                return Owner.HARNESS if inside[0] in _HARNESS else Owner.LIBRARY, "/".join(inside)
        if path.is_relative_to(_STANDARD):
            return Owner.STANDARD, path.relative_to(_STANDARD).as_posix()
        if path.is_relative_to(self._root):
            return Owner.USER, path.relative_to(self._root).as_posix()
        return Owner.USER, path.name


def function_name(code: CodeType) -> str:
    """A comprehension goes by the function around it, into which Python 3.12 folds most."""
    return _COMPREHENSION.sub("", code.co_qualname).replace(".<locals>", "")
