"""The `opprof` fixture. A measurer takes the steps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, TypeVar, overload

import pytest

from pytest_opprof.failing import fail
from pytest_opprof.marker import (
    InvalidArgument,
    Options,
    check_region,
    is_perf_test,
    is_positive,
    options_for,
    plain_number,
    sweep_points,
)
from pytest_opprof.measurement import Measurement
from pytest_opprof.record.stepper import CallStepper, LoopStepper, Stepper, Steps
from pytest_opprof.record.streams import StreamStepper
from pytest_opprof.record.tracers import pausing_coverage

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer

__tracebackhide__ = True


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
        self._valid_limits: list[tuple[object, object]] = []
        self._sweeps: set[str | None] = set()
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
        check: Callable[[Any, Any], object] | Literal["close"] | None = "close",
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Measurement:
        """Measures `fn()` in turns with `over()`, which must take `at_least` times as long.

        Their first results must be close. `check` may be a function of both instead, or None.
        """
        from pytest_opprof.record.agreement import ReferenceStepper

        if check not in ("close", None):
            self._require_callable(check, "check=")
        self._require_callable(fn, "speedup")
        self._require_callable(over, "over=")
        options = self._options(name, setup, overrides)
        if at_least is not None:
            if not is_positive(at_least):
                self._refuse(f"at_least must be a number above 0, such as 1.2, not {at_least!r}")
            options.budgets["at_least"] = plain_number(at_least)
        faster = CallStepper(fn, setup)
        if check is None:
            return self._complete(name, options, faster, CallStepper(over, setup))
        reference = ReferenceStepper(over, setup, faster, check if callable(check) else None)
        measurement = self._complete(name, options, faster, reference)
        if self._measurer and reference.notes:
            self._measurer.add_note(name, reference.notes[0])
        return measurement

    def stream(
        self,
        fn: Callable[[], Iterable[Any]],
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        items: int | None = None,
        **overrides: Any,
    ) -> Measurement:
        """Each step consumes the iterator that `fn()` returns, up to `items`."""
        self._require_callable(fn, "stream")
        if items is not None and not (isinstance(items, numbers.Integral) and is_positive(items)):
            self._refuse(f"a stream's items must be a whole number above 0, not {items!r}")
        timer = self._measurer.running_timer if self._measurer else lambda: None
        stepper = StreamStepper(fn, setup, items, timer)
        return self._complete(name, self._options(name, setup, overrides), stepper)

    def sweep(
        self,
        make_step: Callable[[Any], Callable[[], Any]],
        *,
        over: Iterable[float],
        growth_at_most: float | Mapping[str, float | None] | None = None,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> dict[float, Measurement]:
        """Measures the step that `make_step(n)` returns for each n, and gates its growth with n."""
        self._require_callable(make_step, "sweep")
        try:
            points = sweep_points(name, over, growth_at_most)
        except InvalidArgument as error:
            self._refuse(str(error))
        if name in self._sweeps:
            self._refuse("there is already such a sweep; give each its own name=")
        self._sweeps.add(name)
        measurements = {}
        for point in points:
            options = dataclasses.replace(self._options(point.name, setup, overrides), sweep=point)
            if not callable(step := make_step(point.size)):
                self._refuse(
                    f"sweep's function must return the step, and not a {type(step).__name__}, as "
                    "in `lambda n: functools.partial(model, torch.ones(n))`"
                )
            measurements[point.size] = self._complete(point.name, options, CallStepper(step, setup))
            del step  # its inputs, before the next size's are made
        return measurements

    @overload
    def steps(self, /, *, items: Iterable[T], **arguments: Any) -> Iterator[T]: ...
    @overload
    def steps(self, over: Iterable[T], /, **arguments: Any) -> Iterator[T]: ...
    @overload
    def steps(self, over: None = None, /, **arguments: Any) -> Iterator[int]: ...

    def steps(
        self,
        over: Iterable[Any] | None = None,
        /,
        *,
        name: str | None = None,
        setup: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> Iterator[Any]:
        """Makes the body of a `for` loop the step. With nothing to loop over, counts from 0.

        `items` is either what to loop over, or the number of items that one step processes.
        """
        if over is None and not isinstance(overrides.get("items"), numbers.Number):
            over = overrides.pop("items", None)
        options = self._options(name, setup, overrides)
        stepper = LoopStepper(itertools.count() if over is None else over, setup)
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

    def region(
        self, name: str, *, tolerance: float | None = None, budget_us: float | None = None
    ) -> AbstractContextManager[object]:
        """Labels and times part of a step. A tolerance or a budget gates that time."""
        if tolerance is not None or budget_us is not None:
            self._check_region(tolerance, budget_us)
        if self._measurer is None:
            return nullcontext()
        return self._measurer.region(str(name), tolerance, budget_us)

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

    def _check_region(self, tolerance: object, budget_us: object) -> None:
        if (tolerance, budget_us) not in self._valid_limits:  # once, since this runs within steps
            try:
                check_region(tolerance, budget_us)
            except InvalidArgument as error:
                self._refuse(str(error))
            self._valid_limits.append((tolerance, budget_us))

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

    def _refuse(self, message: str) -> NoReturn:
        fail(f"{self._item.nodeid}: {message}")
