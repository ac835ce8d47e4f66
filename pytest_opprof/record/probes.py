"""Fixed tasks whose time shows how fast the core is right now.

They avoid torch, so that a slower torch cannot correct itself away. Baselines hold their
readings: a probe that changes needs a new name.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


class Probes:
    def __init__(self, wall_ns: Callable[[], int]) -> None:
        self._wall_ns = wall_ns
        # Too small for BLAS to wake its threads.
        square = np.full((48, 48), 0.5, dtype=np.float32)
        product = np.empty_like(square)
        long = np.full(1 << 18, 0.5, dtype=np.float32)
        total = np.empty_like(long)
        short, powers = long[: 1 << 14], total[: 1 << 14]

        def dot() -> None:
            for _ in range(8):
                np.dot(square, square, out=product)

        def python() -> None:
            table = {}
            for number in range(400):
                table[number & 31] = str(number)

        self._tasks: dict[str, Callable[[], object]] = {
            "add": lambda: np.add(long, long, out=total),
            "dot": dot,
            "exp": lambda: np.exp(short, out=powers),
            "python": python,
        }

    def read_us(self) -> dict[str, float]:
        readings = {}
        for name, task in self._tasks.items():
            task()  # unmeasured, or the reading would depend on what the step left in the cache
            start_ns = self._wall_ns()
            task()
            readings[name] = max(self._wall_ns() - start_ns, 1) / 1000
        return readings
