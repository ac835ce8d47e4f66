"""Writes a file so that a reader finds all of it or none."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable
from pathlib import Path


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a GitHub job's summary: others write to it too, so we append once."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    return (
        path.parent in (Path("/dev"), Path("/dev/fd"))
        or (path.exists() and not path.is_file())
        or bool(summary and os.path.realpath(summary) == os.path.realpath(path))
    )


def write_whole(path: Path, parts: Iterable[bytes]) -> None:
    if is_stream(path):
        with path.open("ab") as file:
            file.writelines(parts)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile, whose files only their owner may read.
    draft = path.with_name(f".opprof-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
