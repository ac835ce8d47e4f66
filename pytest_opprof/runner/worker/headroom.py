"""`--opprof-headroom`: holds each measurement against the peaks of its device."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from pytest_opprof.analysis.headroom.calls import TypicalStep, typical_step
from pytest_opprof.analysis.headroom.files import headroom_of_file
from pytest_opprof.analysis.headroom.limits import assess
from pytest_opprof.analysis.headroom.peaks import Peaks
from pytest_opprof.analysis.headroom.result import NOISE, Headroom
from pytest_opprof.analysis.work.counting import IncompleteProfile
from pytest_opprof.judge.result import Result
from pytest_opprof.model.record import Conditions, Record
from pytest_opprof.record import peaks as measuring
from pytest_opprof.runner.worker.measured import Measured
from pytest_opprof.runner.worker.peak_cache import PeakCache, cache_key
from pytest_opprof.trace.packing import unpack

# addcmul(x, x, x) moves half of its counted bytes. Threads that wait for each other on a busy
# machine give peaks that are a hundred times too low.
_MOST_BY_SHARED_INPUTS = 2.5


class HeadroomFinder:
    def __init__(self, config: pytest.Config, say: Callable[[str], None]) -> None:
        self._cache: pytest.Cache | None = getattr(config, "cache", None)
        self._say = say
        self._known: dict[str, PeakCache] = {}

    def find(self, measured: Measured, result: Result) -> Headroom | None:
        """Call with the device's lock held. Whatever goes wrong becomes a note."""
        if measured.unmeasured_reason or measured.input_error or not measured.trace:
            return None
        if result.wall_us is None:
            return Headroom(notes=["it was not timed; leave out --opprof-work-only"])
        if result.device == "mps":
            return Headroom(notes=["the profiler sees no kernels on mps"])
        try:
            trace = unpack(measured.trace)
            if measured.from_file:
                return headroom_of_file(trace)
            return self._assess(typical_step(trace), measured.record, result.wall_us)
        except IncompleteProfile as error:
            return Headroom(notes=[str(error)])
        except Exception as error:  # such as too little memory; advice must not fail a test
            first_line = str(error).partition("\n")[0]
            return Headroom(notes=[f"finding it raised {type(error).__name__}: {first_line}"])

    def _assess(self, step: TypicalStep, record: Record, wall_us: float) -> Headroom:
        conditions = Conditions(record.conditions.device, record.conditions.threads)
        dtypes = step.dtypes & measuring.MEASURABLE_DTYPES
        # First, so that it is read as soon after the step as it can be.
        speed = measuring.cpu_speed(conditions.threads) if dtypes and not step.on_device else 0
        if (key := cache_key(record)) not in self._known:
            self._known[key] = PeakCache(self._cache, record, self._say)
        cache = self._known[key]
        cache.ensure(dtypes)

        def against(share: float) -> Headroom:
            rates = {dtype: share * cache.peaks.flops_per_s[dtype] for dtype in sorted(dtypes)}
            peaks = Peaks(f"measured on {conditions}", rates, cache.peaks.bytes_per_s, share)
            return assess(step, peaks, wall_us)

        headroom = against(1)
        if headroom.beats_peaks or speed > NOISE * cache.peaks.speed:
            cache.retry()
            headroom = against(1)
        elif 0 < NOISE * speed < cache.peaks.speed:
            # Otherwise a neighbour on the same core would pass for something to gain.
            slower = against(speed / cache.peaks.speed)
            slower.notes.append("the CPU was slower than at its best, and the limit allows for it")
            headroom = headroom if slower.beats_peaks else slower
        if cache.peaks.busy and (headroom.uncapped_fraction or 0) > _MOST_BY_SHARED_INPUTS:
            return Headroom(notes=["the machine is too busy to measure its peaks; try a quiet one"])
        if cache.peaks.busy:
            headroom.notes.append(
                "the machine was busy when its peaks were measured, so there may be more to gain; "
                "a run on a quiet machine measures them again"
            )
        return headroom
