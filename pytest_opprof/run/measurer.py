"""Takes the measurements of one test in this process."""

from __future__ import annotations

import functools
import importlib.util
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_opprof.failing import fail
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.marker import InvalidArgument, Options, check_name, plain_number
from pytest_opprof.model.metrics import REGION, limits_time
from pytest_opprof.model.timing import is_uneven, median_us
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices.base import profiler_options
from pytest_opprof.record.pacing import Turns
from pytest_opprof.record.passes import Host
from pytest_opprof.record.plan import ALL_WORK, TIME, Pass
from pytest_opprof.record.ranks import ONE_PROCESS
from pytest_opprof.record.recorder import Recorder, empty_recording
from pytest_opprof.record.recording import RegionLimits
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.streams import StreamStepper
from pytest_opprof.record.timer import Timer
from pytest_opprof.record.torch_private.dynamo import is_being_compiled
from pytest_opprof.run.measured import Measured
from pytest_opprof.run.reading import describe_own_error, from_recording, from_trace_file

__tracebackhide__ = True


_TICK_S = 0.01  # by which a file's time can lag the clock


class Measurer:
    def __init__(
        self, test: str, host: Host, defaults: Mapping[str, Any], *, work_only: bool
    ) -> None:
        self.defaults = defaults
        self.measured: dict[str | None, Measured] = {}
        self.opted_out = False  # some measurement was given enabled=False
        self._test = test
        self._host = host
        self._work_only = work_only
        self._ranks = ONE_PROCESS
        self._recorder: Recorder | None = None
        self._closed = False
        #: When the test's set-up began, since a fixture may write the trace that it loads.
        self.began_s = Clock.date_s()
        # Weak, so that a loop is closed the moment that the user breaks out of it.
        self._loops: weakref.WeakSet[Steps[None]] = weakref.WeakSet()

    def measure(
        self, name: str | None, options: Options, steppers: Sequence[Stepper]
    ) -> Steps[None]:
        """A second stepper is the function that a speedup is over."""
        name = self._begin(name, options)
        passes = ALL_WORK if self._work_only else ALL_WORK | TIME
        profiled, items = options.plan.active * options.plan.repeat, steppers[0].size or 0
        limits_work = not all(map(limits_time, options.budgets))
        try:
            yield from self._record(name, options, passes, steppers)
            _refuse_time_without_data(self.measured[name])
        finally:
            if limits_work and items > profiled:
                self.measured[name].notes.append(
                    f"work was counted on {profiled} of {items} items; raise active= to hold "
                    "them all to the budget"
                )

    def load(self, name: str | None, options: Options, path: Path, lanes: Sequence[str]) -> None:
        name = self._begin(name, options)
        measured = from_trace_file(
            name, path, lanes, work_only=self._work_only, since_s=self.began_s - _TICK_S
        )
        self.measured[name] = _with_rules(measured, _rules(options))

    def note_nothing_measured(self, options: Options) -> None:
        recording = empty_recording("the test asked for the opprof fixture and measured nothing")
        measured = from_recording(None, options.plan, recording, work_only=self._work_only)
        self.measured[None] = replace(measured, rules=_rules(options))

    def figures(self, name: str | None) -> tuple[Mapping[str, Any], str]:
        """What the test may read, and why anything else is missing."""
        measured = self.measured[name]
        why = "--opprof-work-only skips timing" if self._work_only else "it was not recorded"
        if measured.record.conditions.no_data:
            why = "tensors without data are not timed"
        return measured.figures, measured.input_error or measured.unmeasured_reason or why

    def running_timer(self) -> Timer | None:
        return self._recorder.running_timer if self._recorder else None

    def add_note(self, name: str | None, note: str) -> None:
        if name in self.measured:
            self.measured[name].notes.append(note)

    def region(
        self, name: str, tolerance: float | None, budget_us: float | None
    ) -> AbstractContextManager[object]:
        if not (recorder := self._outside_compiled()):
            return nullcontext()
        # torch refuses lone surrogates and cuts a name at NUL.
        name = name.encode(errors="replace").decode().replace("\0", " ")
        return recorder.region(name, RegionLimits(tolerance, budget_us))

    def paused(self) -> AbstractContextManager[object]:
        return recorder.paused() if (recorder := self._outside_compiled()) else nullcontext()

    def unprofiled(self) -> AbstractContextManager[object]:
        return recorder.unprofiled() if (recorder := self._outside_compiled()) else nullcontext()

    def close_later(self, loop: Steps[None]) -> None:
        self._loops.add(loop)

    def close(self) -> None:
        """Stops any loop that the test left part-way."""
        self._closed = True
        for loop in list(self._loops):
            loop.close()

    def forget_unfinished(self) -> None:
        """For a test that skipped: only what has its figures is judged."""
        self.opted_out = True
        self.measured = {
            name: measured for name, measured in self.measured.items() if measured.figures
        }

    def _outside_compiled(self) -> Recorder | None:
        """Compiled code would guard on the recorder's state, and compile again for each phase."""
        return None if is_being_compiled() else self._recorder

    def _record(
        self,
        name: str | None,
        options: Options,
        passes: Iterable[Pass],
        steppers: Sequence[Stepper],
        turns: Turns | None = None,
    ) -> Steps[None]:
        recorder = Recorder(options.plan, passes, steppers, self._host, turns, self._ranks)
        self._recorder = recorder
        try:
            yield from recorder.run()
        finally:
            self._recorder = None
            read = functools.partial(from_recording, name, recorder.plan, work_only=self._work_only)
            try:
                rules = _rules(options, recorder.recording.regions)
                if isinstance(stream := steppers[0].innermost, StreamStepper):
                    rules.items = stream.items_per_step
                self.measured[name] = _with_rules(read(recorder.recording), rules)
            except Exception as fault:
                error = describe_own_error(fault)
                self.measured[name] = replace(read(empty_recording()), input_error=error)
                raise

    def _begin(self, name: str | None, options: Options) -> str | None:
        """Returns the name as a built-in string, since no subclass reaches the controller."""
        if self._closed:
            fail(f"{self._test}: the verdict is already given, so nothing can measure in teardown")
        if options.plan.lines and importlib.util.find_spec("line_profiler") is None:
            fail(f"{self._test}: lines= needs the line_profiler extra; pip install line_profiler")
        try:
            for option in options.plan.profiler:
                check_name(option, profiler_options(), "profiler option")
        except InvalidArgument as error:
            fail(f"{self._test}: {error}")
        return None if name is None else str.__str__(name)


def _refuse_time_without_data(measured: Measured) -> None:
    of_time = list(filter(limits_time, measured.rules.budgets))
    if of_time and measured.record.conditions.no_data:
        measured.input_error = (
            f"{of_time[0]} limits a time, and a step on tensors without data is never timed. "
            "Remove it, or limit the work with budget_flops or budget_total_bytes"
        )


def _rules(options: Options, regions: Mapping[str, RegionLimits] = {}) -> Rules:
    rules = Rules(
        budgets=dict(options.budgets),
        tolerances=dict(options.tolerances),
        runs=options.runs,
        compile_time=options.plan.compile_time,
        items=options.items,
        sweep=options.sweep,
    )
    for name, (tolerance, budget_us) in regions.items():
        if tolerance is not None:
            rules.tolerances[REGION + name] = float(tolerance)
        if budget_us is not None:
            rules.budgets[REGION + name] = plain_number(budget_us)
    return rules


def _with_rules(measured: Measured, rules: Rules) -> Measured:
    measured.record.work.items = rules.items or 0
    if rules.items and (samples := measured.record.samples) and "wall_us" in measured.figures:
        step_us = median_us(samples, "mean_us" if is_uneven(samples) else "wall_us")
        measured.figures["items_per_s"] = rules.items / step_us * 1e6
    return replace(measured, rules=rules)
