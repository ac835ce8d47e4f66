"""What a test can read of one measurement."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pytest

from pytest_opprof.model.metrics import COUNTS

__tracebackhide__ = True


class FigureUnavailable(pytest.skip.Exception):  # type: ignore[misc,name-defined]
    """Skips the test that read a figure which this run does not have."""


class Measurement:
    """One measurement's figures, per step and from this process alone.

    Reading a figure that was not measured skips the test. `result` can always be read.
    """

    def __init__(self, result: Any, figures: Mapping[str, Any], why_missing: str) -> None:
        #: What the first call returned.
        self.result = result
        self._figures = figures
        self._why_missing = why_missing

    def __getattr__(self, name: str) -> int:
        """A count from the reference's table, such as `flops` or `peak_bytes`."""
        if name not in COUNTS:
            raise AttributeError(f"a Measurement has no {name!r}")
        return int(self._read(name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *COUNTS]

    def _read(self, name: str) -> Any:
        if name not in self._figures:
            message = f"{name} was not measured: {self._why_missing}"
            raise FigureUnavailable(message, _use_item_location=True)
        return self._figures[name]

    @property
    def time_us(self) -> float:
        """Median time: device busy time on an accelerator, otherwise wall time."""
        return float(self._read("time_us"))

    @property
    def wall_us(self) -> float:
        return float(self._read("wall_us"))

    @property
    def first_call_us(self) -> float:
        """Wall time of the first step, with any compiling, importing and caching."""
        return float(self._read("first_call_us"))

    @property
    def first_item_us(self) -> float:
        """Of `opprof.stream` only: the wall time until its first item."""
        return float(self._read("first_item_us"))

    @property
    def item_us(self) -> float:
        """Of `opprof.stream` only: the wall time of each further item."""
        return float(self._read("item_us"))

    @property
    def items_per_s(self) -> float:
        """Needs `items=`, except in a stream."""
        return float(self._read("items_per_s"))

    @property
    def regions(self) -> Mapping[str, float]:
        """The time of each `opprof.region`, in microseconds."""
        return dict(self._read("regions"))

    @property
    def speedup(self) -> float:
        """Of `opprof.speedup` only: the other function's wall time over this one's."""
        return float(self._read("speedup"))

    @property
    def flops_per_s(self) -> float:
        return self.flops / self.time_us * 1e6

    @property
    def compile_us(self) -> float:
        """What torch.compile took in this process, with its caches as they were."""
        return float(self._read("compile_us"))

    @property
    def bytes_by_kind(self) -> Mapping[str, int]:
        """`total_bytes` as parameters, gradients, optimizer_state, activations and other."""
        return dict(self._read("bytes_by_kind"))

    @property
    def ops(self) -> Mapping[str, float]:
        """Calls of each operator, inner ones included."""
        return dict(self._read("ops"))

    @property
    def uncounted(self) -> list[str]:
        """Operators whose FLOPs are not in `flops`."""
        return list(self._read("uncounted"))
