"""Times the imports of a Python that a step starts. A copy of this file is its sitecustomize."""

import atexit
import marshal
import os
import sys
import time
from importlib import machinery

_HERE = os.path.dirname(__file__)
_loader = sys.modules["_frozen_importlib"]
_find_and_load = _loader._find_and_load
#: Each module's name, file, importer's file and line, and its time without what it imports.
_rows: list[tuple[str, str, str, int, int]] = []
_inner_ns = [0]


def _timed(name: str, *args: object) -> object:
    frame = sys._getframe(1)
    while frame.f_back and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    _inner_ns.append(0)
    began_ns = time.perf_counter_ns()
    try:
        return _find_and_load(name, *args)
    finally:
        whole_ns = time.perf_counter_ns() - began_ns
        own_ns = whole_ns - _inner_ns.pop()
        _inner_ns[-1] += whole_ns
        if name in sys.modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            _rows.append((name, str(file), frame.f_code.co_filename, frame.f_lineno, own_ns))


def _save() -> None:
    if os.path.isdir(_HERE):
        with open(os.path.join(_HERE, f"{os.getpid()}.imports"), "wb") as file:
            marshal.dump(_rows, file)


if __name__ == "sitecustomize":
    sys.path.remove(_HERE)
    if (_hidden := machinery.PathFinder.find_spec(__name__)) and _hidden.loader:
        _module = sys.modules[__name__] = type(sys)(__name__)
        _module.__file__, _module.__spec__ = _hidden.origin, _hidden
        _hidden.loader.exec_module(_module)
    setattr(_loader, "_find_and_load", _timed)  # noqa: B010 - it is private, and so untyped
    atexit.register(_save)
