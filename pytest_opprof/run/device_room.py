"""Makes room on a device for further processes. A model often fits there only once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import pytest


@dataclass
class DeviceRoom:
    """For one test. It gives up pytest's own fixtures first, and taking turns only after that."""

    release_fixtures: Callable[[], None] = lambda: None
    free_bytes: Callable[[], int | None] = lambda: None
    #: The two sides of a pair must run one after the other.
    one_at_a_time: bool = False
    _released: bool = False

    def expect(self, processes: int, each_bytes: int) -> None:
        """Asks the device first, since running out of memory takes as long as loading a model."""
        while (free_bytes := self.free_bytes()) is not None and processes * each_bytes > free_bytes:
            if not self.make_more(processes):
                return

    def make_more(self, processes: int) -> bool:
        """False if nothing is left to try."""
        if not self._released:
            self._released = True
            self.release_fixtures()
        elif processes > 1 and not self.one_at_a_time:
            self.one_at_a_time = True
        else:
            return False
        return True


def tear_down_early(item: pytest.Item) -> None:
    """Its fixtures of every scope. A later test sets up again those that it needs."""
    item.session._setupstate.teardown_exact(None)
    getattr(item, "funcargs", {}).clear()
