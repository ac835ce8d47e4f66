"""`--opprof-headroom`: holds each measurement against its device's peaks, kept in pytest's cache.

Peaks that are too low would hide headroom for as long as they were kept. So they are measured again
when there is a sign of that, and only ever go up.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import TypeVar

import msgspec
import pytest

from pytest_opprof.baselines.machine import machine_key
from pytest_opprof.count.counting import IncompleteProfile
from pytest_opprof.headroom import measured_peaks as measuring
from pytest_opprof.headroom.assessment import assess, headroom_of_file
from pytest_opprof.headroom.measured_peaks import MeasuredPeaks
from pytest_opprof.headroom.typical_step import TypicalStep, typical_step
from pytest_opprof.judge.result import Result
from pytest_opprof.model.headroom import NOISE, Headroom, Peaks
from pytest_opprof.model.record import Conditions, Record
from pytest_opprof.run.measured import Measured
from pytest_opprof.traces.packing import unpack

K = TypeVar("K")

# A step such as x + x beats any peaks, and must not cost a measurement in every run.
_MOST_RETRIES = 2


class _Stored(MeasuredPeaks):
    retries: int = 0


def cache_key(record: Record) -> str:
    environment, conditions = record.environment, record.conditions
    parts = (machine_key(environment), environment.torch, os.cpu_count(), conditions.threads)
    digest = hashlib.sha256(f"{parts} {measuring.float32_precision()}".encode()).hexdigest()
    return f"opprof/peaks/{conditions.device}-{digest[:16]}"


class PeakCache:
    """For one device at one thread count."""

    def __init__(
        self, cache: pytest.Cache | None, record: Record, say: Callable[[str], None]
    ) -> None:
        self._cache, self._key = cache, cache_key(record)
        self._conditions = record.conditions
        self._say = say
        self._retried = False  # in this run
        self.peaks = self._load()
        self._was_busy = self.peaks.busy

    def ensure(self, dtypes: set[str]) -> None:
        """Measures whatever is missing, and everything if the machine has become quiet."""
        if (stored := self._load()).bytes_per_s:  # another worker may have added to it
            self.peaks = stored
        if self._was_busy and self.peaks.busy and not measuring.machine_is_busy():
            self._was_busy = False
            self._measure(dtypes | self.peaks.flops_per_s.keys(), everything=True)
        missing = dtypes - self.peaks.flops_per_s.keys()
        if missing or not self.peaks.bytes_per_s:
            self._measure(missing, everything=not self.peaks.bytes_per_s)

    def retry(self) -> None:
        """For when something has run faster than the peaks."""
        if not self._retried and self.peaks.retries < _MOST_RETRIES:
            self._retried = True
            self.peaks.retries += 1
            self._measure(set(self.peaks.flops_per_s), everything=True)

    def _measure(self, dtypes: set[str], *, everything: bool) -> None:
        self._say("measuring the device's peaks")
        peaks, conditions = self.peaks, self._conditions
        new = measuring.measure_peaks(
            conditions.device, conditions.threads, sorted(dtypes), bandwidth=everything
        )
        if everything:  # one quiet measurement is enough
            peaks.busy = new.busy and (peaks.busy or not peaks.bytes_per_s)
        else:
            peaks.busy |= new.busy
        peaks.flops_per_s = _higher(peaks.flops_per_s, new.flops_per_s)
        peaks.bytes_per_s = _higher(peaks.bytes_per_s, new.bytes_per_s)
        peaks.speed = max(peaks.speed, new.speed)
        if self._cache is not None:
            self._cache.set(self._key, msgspec.to_builtins(peaks, str_keys=True))

    def _load(self) -> _Stored:
        stored = self._cache.get(self._key, {}) if self._cache is not None else {}
        try:
            return msgspec.convert(stored, _Stored, str_keys=True)
        except msgspec.ValidationError:
            return _Stored()


def _higher(old: dict[K, float], new: dict[K, float]) -> dict[K, float]:
    return old | {name: max(rate, old.get(name, 0)) for name, rate in new.items()}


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
        if result.verdict in ("unmeasured", "not_compared") and result.work is None:
            return None  # its reason says why it has no figures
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
