"""The part of the report's address that opens one measurement."""

from __future__ import annotations

import hashlib
import re

_MAX_READABLE_CHARS = 48


def anchor(test: str, name: str | None) -> str:
    """Such as `test_block-3fa2c1`. The hash tells apart tests that read the same."""
    path, _, parameters = test.partition("[")
    function = re.split(r"::|[/\\]", path)[-1]
    # A parameter or name that holds a path would put somebody's folders in the address.
    details = [text for text in (parameters, name or "") if not re.search(r"[/\\]", text)]
    words = re.findall(r"\w+", " ".join([function, *details]), flags=re.ASCII)
    readable = "-".join(words)[:_MAX_READABLE_CHARS].rstrip("-") or "test"
    digest = hashlib.sha256(ascii((test, name)).encode()).hexdigest()
    return f"{readable}-{digest[:6]}"
