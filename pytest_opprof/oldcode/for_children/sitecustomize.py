"""Makes a Python that the old side starts import the old code, however the project is installed.

Python runs this as it starts, because its folder is on PYTHONPATH. Its time is part of the step,
so it imports next to nothing.
"""

import os
import sys
from importlib import machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_LINES = os.environ.get("OPPROF_CHILD_IMPORTS", "").splitlines()
_PLACES = dict(zip(_LINES[::2], _LINES[1::2], strict=True))  # this side's folders, and the old ones
_NOT_THE_PROJECT = {"site-packages", "dist-packages", "pytest_opprof"}


def _counterpart(path: str) -> str:
    real = os.path.realpath(path) + os.sep
    for this, other in _PLACES.items():
        is_python = real.startswith(sys.base_prefix) and not this.startswith(sys.base_prefix)
        if real.startswith(this + os.sep) and not (real.startswith(other + os.sep) or is_python):
            below = real[len(this) : -1]
            return other + below if _NOT_THE_PROJECT.isdisjoint(below.split(os.sep)) else path
    return path


class _Redirect:
    def __init__(self) -> None:
        self._redirected: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> machinery.ModuleSpec | None:
        if "." in name and name.partition(".")[0] not in self._redirected:
            return None
        finders = (
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is None or not (spec.has_location and spec.origin):
            if spec and (folders := list(spec.submodule_search_locations or ())):
                self._redirected.add(name)  # a namespace package, which may span both
                if folders != (old_folders := list(map(_counterpart, folders))):
                    spec.submodule_search_locations = old_folders
            return spec
        if (old := _counterpart(spec.origin)) == spec.origin:
            return spec
        if not os.path.isfile(old):
            raise ModuleNotFoundError(f"No module named {name!r} in the old code", name=name)
        self._redirected.add(name)
        kind = machinery.SourceFileLoader if old.endswith(".py") else machinery.ExtensionFileLoader
        found = machinery.ModuleSpec(name, kind(name, old), origin=old)
        found.has_location = True
        if spec.submodule_search_locations is not None:
            found.submodule_search_locations = [os.path.dirname(old)]
        return found


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [_counterpart(entry) for entry in sys.path if entry != here]
    hidden = machinery.PathFinder.find_spec(__name__)  # the environment's own file of this name
    if hidden and hidden.loader:
        module = sys.modules[__name__] = type(sys)(__name__)
        module.__file__, module.__spec__ = hidden.origin, hidden
        hidden.loader.exec_module(module)
    sys.meta_path.insert(0, _Redirect())


_start()
