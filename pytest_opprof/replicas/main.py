"""A replica's entry point. Run by path, so that it is the parent's own version."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

#: Holds folders to search after the interpreter's own libraries.
LATE_PATH = "OPPROF_LATE_PYTHONPATH"


def main() -> int:
    # Tests may read and print, so the parent's pipes move off the standard descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    sys.path += filter(None, os.environ.pop(LATE_PATH, "").split(os.pathsep))
    spec = importlib.util.spec_from_file_location("pytest_opprof", here.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from pytest_opprof.replicas.serving import serve

    return serve(requests, replies)


if __name__ == "__main__":
    sys.exit(main())
