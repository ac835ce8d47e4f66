"""File names for test ids: short, distinct, and valid on every file system."""

from __future__ import annotations

import hashlib
import re
from pathlib import PurePosixPath

_LONGEST = 60
_DEEPEST = 120
_PLAIN = re.compile(r"[a-z0-9_]([a-z0-9_.\[\]-]*[a-z0-9_\]])?")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """The text itself if it is plain, or else a readable stem and a hash.

    A capital is enough for a hash. Hashing only on an actual collision would rename one test's
    file when another test is added.
    """
    if len(text) <= _LONGEST and _PLAIN.fullmatch(text) and not _RESERVED_ON_WINDOWS.match(text):
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
    stem = re.sub(r"[^A-Za-z0-9_\[\]-]+", "_", text)[: _LONGEST - 11].strip("_-")
    return f"{stem or 'test'}-{digest}"


def baseline_path(test: str) -> PurePosixPath:
    """Where a test's baseline lies within a machine's folder."""
    file, _, name = test.partition("::")
    folders = file.split("/") if len(file) <= _DEEPEST else [file]
    return PurePosixPath(*map(safe_name, folders), f"{safe_name(name)}.json")
