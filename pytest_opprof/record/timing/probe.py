"""A fixed task whose time shows how fast the core is right now.

It avoids torch, so that a slower torch cannot explain itself away. Baselines hold its readings:
a task that changes needs a new name.
"""

from __future__ import annotations

from pytest_opprof.record.timing.clock import Clock


def probe_us(clock: Clock) -> float:
    _task()  # unmeasured, or the reading would depend on what the step left in the cache
    start_ns = clock.wall_ns()
    _task()
    return max(clock.wall_ns() - start_ns, 1) / 1000


def _task() -> None:
    table = {}
    for number in range(400):
        table[number & 31] = str(number)
