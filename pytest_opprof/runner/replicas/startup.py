"""Spares a starting replica the garbage collections that are a fifth of importing torch."""

from __future__ import annotations

import gc

# A threshold, so that `gc.isenabled()` stays the project's own business.
_NEVER = 1 << 30


class HeldCollections:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()[0]
        gc.set_threshold(_NEVER)

    def resume(self) -> None:
        if gc.get_threshold()[0] == _NEVER:  # else the project has chosen its own
            gc.set_threshold(self._usual)
