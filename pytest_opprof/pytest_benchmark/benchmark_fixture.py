"""The `benchmark` fixture and its `stats`: pytest-benchmark's interface, on top of `opprof`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, quantiles, stdev
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_opprof.failing import fail
from pytest_opprof.fixture import Opprof
from pytest_opprof.marker import options_for
from pytest_opprof.measurement import Measurement
from pytest_opprof.model.timing import steps_us
from pytest_opprof.pytest_benchmark.flags import is_disabled, marker_arguments

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer

__tracebackhide__ = True

_WHISKER = 1.5  # Tukey's, in interquartile ranges


def summarise(data: Sequence[float], iterations: int) -> dict[str, Any]:
    mean, spread = fmean(data), stdev(data) if data[1:] else 0.0
    q1, median, q3 = quantiles(data, n=4, method="inclusive") if data[1:] else [data[0]] * 3
    reach = _WHISKER * (q3 - q1)
    usual = [one for one in data if q1 - reach <= one <= q3 + reach]
    beyond_spread = sum(abs(one - mean) > spread for one in data)
    return {
        "min": min(data),
        "max": max(data),
        "mean": mean,
        "stddev": spread,
        "rounds": len(data),
        "median": median,
        "iqr": q3 - q1,
        "q1": q1,
        "q3": q3,
        "iqr_outliers": len(data) - len(usual),
        "stddev_outliers": beyond_spread,
        "outliers": f"{beyond_spread};{len(data) - len(usual)}",
        "ld15iqr": min(usual),
        "hd15iqr": max(usual),
        "ops": 1 / mean,
        "total": sum(data),
        "data": list(data),
        "iterations": iterations,
    }


class Stats(SimpleNamespace):
    """A figure is read as `stats.stats.median`, `stats["median"]` or `stats.get("median")`."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self.stats if hasattr(self.stats, name) else self, name)

    def get(self, name: str, default: object = None) -> Any:
        return getattr(self.stats, name, getattr(self, name, default))


def as_stats(entry: dict[str, Any]) -> Stats:
    """From a test's entry in the JSON file."""
    figures = SimpleNamespace(**entry["stats"])
    return Stats(**entry | {"stats": figures}, iterations=figures.iterations)


# Besides the profiler's schedule: first steps, a warm-up, a pair's twelve turns, and explaining.
_FEWEST_OTHER_STEPS = 26
_MORE_CALLS = (
    "If this passes under pytest-benchmark: --opprof-benchmarks may make more calls than `rounds`. "
    "Give each call fresh state with pedantic(setup=...), or cap them with perf(max_steps=...)"
)


class Benchmark:
    def __init__(self, item: pytest.Function, opprof: Opprof, measurer: Measurer | None) -> None:
        callspec = getattr(item, "callspec", None)
        self.name, self.fullname = item.name, item.nodeid
        self.param = callspec.id if callspec else None
        self.params = callspec.params if callspec else None
        self.group = marker_arguments(item).get("group")
        self.extra_info: dict[str, Any] = {}
        self.disabled = is_disabled(item.config) or not opprof.enabled
        self._item = item
        self._opprof = opprof
        self._measurer = measurer
        # A test that has both fixtures keeps the unnamed measurement for its own call of `opprof`.
        both = "opprof" in inspect.signature(item.function).parameters
        self._name = "benchmark" if both else None
        self._used = False
        self._measurement: Measurement | None = None

    @property
    def enabled(self) -> bool:
        return not self.disabled

    @property
    def stats(self) -> Stats | None:
        """None before the call and when disabled. Skips the test if there is no time to read."""
        if self._measurement is None or self.disabled:
            return None
        figures = self._timed() or summarise([self._measurement.wall_us / 1e6], 1)
        return as_stats({**self._about(), "stats": figures})

    def __call__(self, function_to_benchmark: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._measure(functools.partial(function_to_benchmark, *args, **kwargs))

    def pedantic(
        self,
        target: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., object] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        counts = {"rounds": rounds, "iterations": iterations, "warmup_rounds": warmup_rounds}
        for name, count in counts.items():
            if not isinstance(count, int) or count < (least := int(name != "warmup_rounds")):
                raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}")
        if iterations > 1 and setup:
            raise ValueError("with a setup function, iterations must be 1")
        # Without a setup, nothing says that the target bears more calls than the suite asks for.
        limit = {} if setup else self._step_limit((warmup_rounds + rounds) * iterations)
        if not (setup or teardown):
            return self._measure(functools.partial(target, *args, **kwargs or {}), **limit)
        calls = _PreparedCalls(target, (args, kwargs or {}), setup, teardown)
        result = self._measure(calls.call, setup=calls.prepare, **limit)
        calls.finish()
        return result

    def entry(self) -> dict[str, Any] | None:
        """This test in --benchmark-json's file, if it was timed."""
        figures = self._timed()
        return figures and {**self._about(), "options": {}, "stats": figures}

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"--opprof-benchmarks does not support benchmark.{name}; use the opprof fixture in "
            "this test, or run it without the flag"
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_timer":  # the way to give a running test a timer of its own
            self.__getattr__(name)  # which refuses it
        super().__setattr__(name, value)

    def _measure(self, step: Callable[[], Any], **options: Any) -> Any:
        if self._used:
            fail(f"{self.fullname}: the benchmark fixture can measure only once in a test")
        self._used = True
        try:
            self._measurement = self._opprof.measure(
                step, name=self._name, enabled=self.enabled, **options
            )
        except Exception as error:
            if self.enabled:
                error.add_note(_MORE_CALLS)
            raise
        return self._measurement.result

    def _step_limit(self, calls: int) -> dict[str, int]:
        """No limit where the calls are too few to measure: the target must bear more anyway."""
        plan = options_for(self._item, self._measurer.defaults if self._measurer else None).plan
        enough = calls >= plan.scheduled_steps + _FEWEST_OTHER_STEPS
        return {"max_steps": calls} if enough and plan.max_steps is None else {}

    def _timed(self) -> dict[str, Any] | None:
        measured = self._measurer.measured.get(self._name) if self._measurer else None
        if measured is None or "wall_us" not in measured.figures:
            return None
        sample = measured.record.samples[0]
        return summarise([time_us / 1e6 for time_us in steps_us(sample, "wall_us")], sample.batch)

    def _about(self) -> dict[str, Any]:
        names = ("group", "name", "fullname", "params", "param", "extra_info")
        return {name: getattr(self, name) for name in names}


class _PreparedCalls:
    """Runs each call's teardown with the next call's setup, so that neither is measured."""

    def __init__(
        self,
        target: Callable[..., Any],
        given: tuple[Sequence[Any], Mapping[str, Any]],
        setup: Callable[[], Any] | None,
        teardown: Callable[..., object] | None,
    ) -> None:
        self._target = target
        self._args, self._kwargs = self._given = given
        self._setup = setup
        self._teardown = teardown
        self._prepared = False

    def prepare(self) -> None:
        self.finish()
        returned = self._setup() if self._setup else None
        if returned and any(self._given):
            raise TypeError("pass args and kwargs, or a setup that returns them, but not both")
        self._args, self._kwargs = returned or self._given
        self._prepared = True

    def call(self) -> Any:
        return self._target(*self._args, **self._kwargs)

    def finish(self) -> None:
        if self._prepared and self._teardown:
            self._prepared = False
            self._teardown(*self._args, **self._kwargs)
