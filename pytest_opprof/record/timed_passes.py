"""Takes the timed passes of one measurement, and keeps the rounds of the last complete one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median

from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.pacing import MIN_ROUNDS, Pace, Pacer, drift
from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.record.ranks import Ranks
from pytest_opprof.record.recording import Recording
from pytest_opprof.record.schedule import OTHER_PROFILER
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.timer import CollectorWatch, Timer, to_timing
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.tracers import TIMING_BEGINS

__tracebackhide__ = True

_THROTTLED_BELOW = 0.9


class ClockWatch:
    def __init__(self) -> None:
        self._readings_mhz: list[int] = []

    def read(self, device: Device) -> None:
        if mhz := device.clock_mhz():
            self._readings_mhz.append(mhz)

    def notes(self) -> list[str]:
        """A clock that is still rising, or dips once, is not throttled."""
        if len(self._readings_mhz) < 4:
            return []
        top_mhz = max(self._readings_mhz)
        later_mhz = median(self._readings_mhz[self._readings_mhz.index(top_mhz) :])
        if later_mhz >= _THROTTLED_BELOW * top_mhz:
            return []
        return [
            f"the device's clock fell from {top_mhz} to {later_mhz:.0f} MHz, so it may be "
            "throttled; let it cool, or lock its clocks"
        ]


class TimedPasses:
    def __init__(
        self,
        recording: Recording,
        steppers: Sequence[Stepper],
        guard: ProfilerGuard,
        between_rounds: Callable[[], None],
        ranks: Ranks,
    ) -> None:
        self._recording = recording
        self._steppers = steppers
        self._guard = guard
        self._ranks = ranks
        self._between_rounds = between_rounds
        self._pacers: list[Pacer] = []

    @property
    def running(self) -> Timer | None:
        timers = (timer for pacer in self._pacers for timer in pacer.timers)
        return next((timer for timer in timers if timer.running), None)

    @property
    def complete(self) -> list[Pacer]:
        return [pacer for pacer in self._pacers if len(pacer.kept()[0]) >= MIN_ROUNDS]

    def run(
        self, pace: Pace, clock: Clock, device: Device, *, cold_cache: bool, workers: int
    ) -> Steps[None]:
        uneven = yield from self._ranks.agree(self._recording.later.may_be_uneven)
        starts = self._guard.starts
        yield TIMING_BEGINS
        collector = CollectorWatch()
        timers = [
            Timer(
                stepper,
                device,
                clock,
                collector,
                cold_cache=cold_cache,
                between_rounds=self._between_rounds,
                ranks=self._ranks,
            )
            for stepper in self._steppers
        ]
        self._pacers.append(pacer := Pacer(timers, workers))
        pacer.may_be_uneven = uneven
        with collector:
            yield from pace(pacer)
        if self._guard.running or self._guard.starts != starts:
            raise Unmeasurable(OTHER_PROFILER)

    def keep(self) -> None:
        recording, pacer = self._recording, self.complete[-1]
        kept = pacer.kept()
        recording.timed.warm_steps = pacer.steps_until_steady()
        recording.timed.timing = to_timing(kept[0])
        recording.timed.timing.first_call_us = recording.first_call.time_us
        recording.timed.reference = to_timing(kept[1]) if kept[1:] else None
        if share := pacer.timers[0].collector_share:
            recording.notes.append(
                f"{share:.0%} of the time goes on Python's full garbage collections, which are "
                "spread evenly over the steps"
            )
        if change := drift(kept[0]):
            recording.notes.append(
                f"step time drifted by {change:+.0%} while it was timed; if steps change "
                "their inputs or state, reset them in setup="
            )
