"""Fixed tasks whose time shows how fast the core is right now.

They avoid torch, so that a slower torch cannot correct itself away. Baselines hold their
readings: a probe that changes needs a new name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from pytest_opprof.record.timing.clock import Clock

_STREAM_BYTES = 48 << 20  # more than a core's share of any cache
_PAGE_BYTES = 4096


class Probes:
    def __init__(self, wall_ns: Callable[[], int]) -> None:
        self._wall_ns = wall_ns
        # Too small for BLAS to wake its threads.
        square, product = (array.reshape(48, 48) for array in _aligned_pair(48 * 48))
        long, total = _aligned_pair(1 << 18)
        short, powers = long[: 1 << 14], total[: 1 << 14]

        self._lines = _aligned_pair(1 << 18)[0][::16]  # one value in each cache line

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
        self._lines.max()
        readings = {}
        for name, task in self._tasks.items():
            task()  # unmeasured, or the reading would depend on what the step left in the cache
            readings[name] = self._time_us(task)
        # The tasks have pushed these lines into the shared cache, where strangers evict them.
        readings["reread"] = self._time_us(self._lines.max)
        return readings

    def _time_us(self, task: Callable[[], object]) -> float:
        start_ns = self._wall_ns()
        task()
        return max(self._wall_ns() - start_ns, 1) / 1000


def _aligned_pair(size: int) -> list[np.ndarray]:
    """Where arrays start within a page moves a probe by a fifth, so they always start alike."""
    pair = []
    for offset_bytes in (0, _PAGE_BYTES // 2):
        block = np.full(size + _PAGE_BYTES // 4, 0.5, dtype=np.float32)
        first = (offset_bytes - block.ctypes.data) % _PAGE_BYTES // 4
        pair.append(block[first : first + size])
    return pair


def memory_bytes_per_us(clock: Clock) -> list[float]:
    """Readings of how fast memory streams, which strangers change. It flushes the caches."""
    stream, speeds = _stream(), []
    for _ in range(2):
        began_ns = clock.wall_ns() - clock.delay_ns()
        stream.max()
        if (time_ns := clock.wall_ns() - clock.delay_ns() - began_ns) > 0:
            speeds.append(1000 * _STREAM_BYTES / time_ns)
    return speeds


@functools.cache
def _stream() -> np.ndarray:
    return np.ones(_STREAM_BYTES // 8)
