"""A step that consumes an iterator, and times its first item apart from the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from pytest_opprof.record.stepper import CallStepper

if TYPE_CHECKING:
    from pytest_opprof.record.timer import Timer

__tracebackhide__ = True

_MOST_ITEMS = 1_000_000  # an iterator that goes on for longer is taken to be endless


class StreamStepper(CallStepper):
    """Its result is the list of the first step's items."""

    def __init__(
        self,
        start: Callable[[], Iterable[Any]],
        setup: Callable[[], object] | None,
        most_items: int | None,
        running_timer: Callable[[], Timer | None],
    ) -> None:
        super().__init__(self._consume, setup)
        self._start = start
        self._most_items = most_items
        self._running_timer = running_timer
        self._items = 0

    @property
    def items_per_step(self) -> float | None:
        return round(self._items / self.done, 1) if self.done else None

    def _consume(self) -> list[Any]:
        timer, kept, count = self._running_timer(), [], 0
        began_ns = first_ns = last_ns = timer.elapsed_ns() if timer else 0
        for item in islice(self._start(), self._most_items or _MOST_ITEMS + 1):
            count += 1
            if timer:  # after each item, since a loader that ends takes long to stop its workers
                last_ns = timer.elapsed_ns()
                if count == 1:
                    first_ns = last_ns = last_ns + timer.wait_for_device_ns()
            if self._keeps_result:
                kept.append(item)
        self._check(count)
        self._items += count
        if timer:
            timer.parts_ns["first_item_us"] += first_ns - began_ns
            if count > 1:
                rest_ns = last_ns + timer.wait_for_device_ns() - first_ns
                timer.parts_ns["item_us"] += rest_ns // (count - 1)
        return kept

    def _check(self, count: int) -> None:
        if not count:
            raise ValueError(
                "the stream gave no item. Its function is called for every step, and must return "
                "an iterator that has not been used up, as `lambda: iter(loader)` does"
            )
        if count > _MOST_ITEMS and not self._most_items:
            raise ValueError(f"the stream has over {_MOST_ITEMS:,} items; limit them with items=")
