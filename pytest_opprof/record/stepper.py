"""Runs steps, whether a step is a call or the body of the user's loop.

Recording is written as generators. A loop's step is a `yield` of its item all the way up to the
user's `for`; a call's step yields nothing.
"""

from __future__ import annotations

import inspect
import io
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeVar

__tracebackhide__ = True

T = TypeVar("T")
Steps = Generator[Any, None, T]
_MOST_PARTS = 100  # of a result; a longer list is data, and its parts are alike


class OutOfSteps(Exception):
    """The items ran out, or `max_steps` was reached."""


class LazyResult(TypeError):
    """The step only built a coroutine or an iterator, which takes no time and does no work."""


class Stepper:
    #: Nothing has to happen between steps, so several can share one pair of clock readings.
    back_to_back = False
    #: The user's code may end the steps at any time.
    may_stop_early = False
    #: How many different items there are, if that is known.
    size: int | None = None

    def __init__(self) -> None:
        self.done = 0
        self.limit: float = math.inf
        self.result: Any = None  # of the first call, unless that was too costly to keep
        self.owes_result = False

    @property
    def left(self) -> float:
        return self.limit - self.done

    @property
    def innermost(self) -> Stepper:
        """The one that runs the user's code, where this one only passes steps on."""
        return self

    def prepare(self) -> None:
        """The unmeasured part, due before every `run`."""
        if self.left < 1:
            raise OutOfSteps

    def run(self, count: int = 1) -> Steps[None]:
        raise NotImplementedError

    def rewind(self) -> None:
        """Goes back to the first item, where items can be iterated again."""

    def forget_result_if(self, is_costly: Callable[[Any], bool]) -> None:
        if is_costly(self.result):
            self.result, self.owes_result = None, True

    def step_for_result(self) -> Steps[None]:
        """One last call, if the first one's result was not kept."""
        if self.owes_result:
            self.prepare()
            self.keep_next_result()
            yield from self.run()

    def keep_next_result(self) -> None:
        pass

    def step(self) -> Steps[None]:
        self.prepare()
        yield from self.run()

    def once(self) -> Steps[None]:
        """One step, if there is an item for it."""
        with suppress(OutOfSteps):
            yield from self.step()


class CallStepper(Stepper):
    def __init__(self, call: Callable[[], Any], setup: Callable[[], object] | None = None) -> None:
        super().__init__()
        self.function = call
        self._setup = setup
        self._keeps_result = True
        self.back_to_back = setup is None

    def keep_next_result(self) -> None:
        self._keeps_result = True

    def prepare(self) -> None:
        super().prepare()
        if self._setup is not None:
            _refuse_lazy(self._setup())

    def run(self, count: int = 1) -> Steps[None]:
        call = self.function
        repeats = count
        if self._keeps_result:
            self.result, self._keeps_result = _refuse_lazy_result(call()), False
            repeats -= 1
        for _ in itertools.repeat(None, repeats):
            call()
        self.done += count
        yield from ()


class LoopStepper(Stepper):
    may_stop_early = True

    def __init__(self, items: Iterable[Any], setup: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._items = items
        self._iterator: Iterator[Any] = iter(items)
        self._setup = setup
        self._item: Any = None
        self._previous: Any = None
        with suppress(TypeError, NotImplementedError):
            self.size = len(items)  # type: ignore[arg-type]

    def prepare(self) -> None:
        super().prepare()
        # Held, or rebinding the loop's variable would free it inside the next step.
        self._previous, self._item = self._item, self._fetch()
        if self._setup is not None:
            _refuse_lazy(self._setup())

    def rewind(self) -> None:
        self._iterator = iter(self._items)

    def _fetch(self) -> Any:
        for item in self._iterator:
            return item
        self.rewind()
        for item in self._iterator:
            return item
        raise OutOfSteps

    def run(self, count: int = 1) -> Steps[None]:
        yield self._item
        self.done += 1


def _refuse_lazy_result(result: T) -> T:
    """A setup may well return an iterator. A step that does has put its work off."""
    _refuse_lazy(result)
    # One that knows its length walks over what exists already.
    is_eager = isinstance(result, io.IOBase | Sized) or hasattr(type(result), "__length_hint__")
    if isinstance(result, Iterator) and not is_eager:
        raise _lazy(f"a lazy {type(result).__name__} object", "list(step())")
    parts: Any = result if type(result) in (dict, list, tuple) else ()
    for part in itertools.islice(parts.values() if type(parts) is dict else parts, _MOST_PARTS):
        if isinstance(part, GeneratorType | map | filter):
            raise _lazy(f"a lazy {type(part).__name__} object in its result", "list(step()[...])")
    return result


def _refuse_lazy(result: T) -> T:
    if inspect.iscoroutine(result):
        result.close()
        kind, body = "a coroutine", "await step()"
    elif inspect.isasyncgen(result):
        kind, body = "an async generator", "[item async for item in step()]"
    elif inspect.isgenerator(result):
        kind, body = "a generator", "list(step())"
    else:
        return result
    raise _lazy(kind, body)


def _lazy(kind: str, body: str) -> LazyResult:
    return LazyResult(
        f"the function returned {kind}, so its work would not be measured. "
        f"Write `for _ in opprof.steps(): {body}`"
        + (", or time its items with `opprof.stream(step)`" if body.startswith("list") else "")
    )
