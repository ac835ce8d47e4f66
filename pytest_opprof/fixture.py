"""The `opprof` fixture and the `Measurement` that it returns. A measurer takes the steps."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import pytest

from pytest_opprof.failing import fail
from pytest_opprof.marker import Options, is_perf_test, is_positive, options_for, plain_number
from pytest_opprof.model.metrics import COUNTS
from pytest_opprof.record.stepper import CallStepper, LoopStepper, Stepper, Steps
from pytest_opprof.record.tracers import pausing_coverage

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer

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


P = ParamSpec("P")
T = TypeVar("T")

#: Present when this process measures. Gives each test's measurer.
MEASURERS: pytest.StashKey[Callable[[pytest.Item], Measurer]] = pytest.StashKey()


class Opprof:
    """Measures steps under --opprof, and runs each once without it."""

    def __init__(self, item: pytest.Item, measurer: Measurer | None) -> None:
        self._item = item
        opted_out = item.get_closest_marker("perf") is not None and not is_perf_test(item)
        self._measurer = None if opted_out else measurer
        self._names: list[str | None] = []
        self._inside = False

    @property
    def enabled(self) -> bool:
        """Whether this test is being measured."""
        return self._measurer is not None

    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Measures `fn(*args, **kwargs)` and returns the first call's result."""
        self._require_callable(fn, "opprof")
        call = functools.partial(fn, *args, **kwargs) if args or kwargs else fn
        result: T = self.measure(call).result
        return result

    def measure(
        self,
        fn: Callable[[], Any],
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Measurement:
        """Measures `fn()`. `setup` runs before every step; `overrides` are marker arguments."""
        self._require_callable(fn, "measure")
        stepper = CallStepper(fn, setup)
        return self._complete(name, self._options(name, setup, overrides), stepper)

    def speedup(
        self,
        fn: Callable[[], Any],
        *,
        over: Callable[[], Any],
        at_least: float | None = None,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Measurement:
        """Measures `fn()` in turns with `over()`, which must take `at_least` times as long."""
        self._require_callable(fn, "speedup")
        self._require_callable(over, "over=")
        options = self._options(name, setup, overrides)
        if at_least is not None:
            if not is_positive(at_least):
                self._refuse(f"at_least must be a number above 0, such as 1.2, not {at_least!r}")
            options.budgets["at_least"] = plain_number(at_least)
        return self._complete(name, options, CallStepper(fn, setup), CallStepper(over, setup))

    @overload
    def steps(
        self,
        items: None = None,
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Iterator[int]: ...

    @overload
    def steps(
        self,
        items: Iterable[T],
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Iterator[T]: ...

    def steps(
        self,
        items: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Iterator[Any]:
        """Makes the body of a `for` loop the step. Without `items`, counts from 0."""
        options = self._options(name, setup, overrides)
        stepper = LoopStepper(itertools.count() if items is None else items, setup)
        loop = pausing_coverage(self._run(name, options, stepper))
        if self._measurer is not None:
            self._measurer.close_later(loop)
        return loop

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        lanes: str | Sequence[str] = (),
        **overrides: Any,
    ) -> Measurement:
        """Measures a trace that another tool recorded. `lanes` are a generic trace's device."""
        if not isinstance(path, str | os.PathLike):
            self._refuse(f"load takes the path of a trace, not a {type(path).__name__}")
        options = self._options(name, None, overrides)
        self._refuse_nesting()
        if self._measurer is not None and options.enabled:
            self._measurer.load(
                name, options, Path(path), [lanes] if isinstance(lanes, str) else lanes
            )
        elif self._measurer is not None:
            self._measurer.opted_out = True
        return self._measurement(name, options, None)

    def fake_tensors(self) -> AbstractContextManager[None]:
        """Tensors and modules that are made in this block hold no data."""
        from pytest_opprof.record.torch_private.fake import fake_tensors

        return fake_tensors()

    def region(self, name: str) -> AbstractContextManager[object]:
        """Labels part of a step in the trace and the report."""
        return self._measurer.region(str(name)) if self._measurer else nullcontext()

    def paused(self) -> AbstractContextManager[object]:
        """Leaves part of a step out of both time and work."""
        return self._measurer.paused() if self._measurer else nullcontext()

    def unprofiled(self) -> AbstractContextManager[object]:
        """Switches the collection of operators off for part of a step. Its time still counts."""
        return self._measurer.unprofiled() if self._measurer else nullcontext()

    def _options(self, name: str | None, setup: object, overrides: dict[str, Any]) -> Options:
        if setup is not None:
            self._require_callable(setup, "setup=")
        if name is not None and not (isinstance(name, str) and name.isprintable() and name):
            self._refuse(f"name must be a line of text, not {name!r}")
        if name in self._names:
            what = "an unnamed measurement" if name is None else f"a measurement named {name!r}"
            self._refuse(
                f"there is already {what}; give each its own, as in opprof.measure(fn, name=...)"
            )
        self._names.append(name)
        return options_for(
            self._item, self._measurer.defaults if self._measurer else None, overrides
        )

    def _complete(self, name: str | None, options: Options, *steppers: Stepper) -> Measurement:
        for _ in pausing_coverage(self._run(name, options, *steppers)):
            pass
        return self._measurement(name, options, steppers[0].result)

    def _measurement(self, name: str | None, options: Options, result: object) -> Measurement:
        if self._measurer is None or not options.enabled:
            why = "run with --opprof, or read figures under `if opprof.enabled:`"
            return Measurement(result, {}, why)
        return Measurement(result, *self._measurer.figures(name))

    def _run(self, name: str | None, options: Options, *steppers: Stepper) -> Steps[None]:
        self._refuse_nesting()
        self._inside = True
        try:
            if self._measurer is not None and options.enabled:
                yield from self._measurer.measure(name, options, steppers)
            else:
                if self._measurer is not None:
                    self._measurer.opted_out = True
                for stepper in steppers:
                    yield from stepper.once()
        finally:
            self._inside = False

    def _refuse_nesting(self) -> None:
        if self._inside:
            self._refuse(
                "a measurement cannot start inside another. Use opprof.region() to label part of "
                "a step, and finish or close one opprof.steps() loop before the next"
            )

    def _require_callable(self, value: object, taker: str) -> None:
        if not callable(value):
            self._refuse(
                f"{taker} takes a function, not a {type(value).__name__}; pass it uncalled"
            )

    def _refuse(self, message: str) -> None:
        fail(f"{self._item.nodeid}: {message}")
