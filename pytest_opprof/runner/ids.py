"""The id under which a test's baseline is kept."""

from __future__ import annotations

import pytest


def stable_id(item: pytest.Item) -> str:
    """The node id, without the "@group" that xdist up to 3.8 adds under --dist=loadgroup."""
    groups = {
        str(marker.args[0] if marker.args else marker.kwargs.get("name", "default"))
        for marker in item.iter_markers("xdist_group")
    }
    nodeid = item.nodeid.removesuffix("@" + "_".join(sorted(groups))) if groups else item.nodeid
    return nodeid.encode(errors="backslashreplace").decode()
