"""Compares two sides as if they had met one machine, as far as the probes can tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from pytest_opprof.judge.floor import floor_difference, gap
from pytest_opprof.judge.scores import contention, log_spread, median_us, real_score
from pytest_opprof.judge.sensitivity import Prior, Rounds, level
from pytest_opprof.judge.statistics import Estimate, Noise, difference, pooled
from pytest_opprof.model.timing import CACHE_PROBES, Timing, parts_of, steps_us

# How far a step may be from following the core's probes one for one, and each of them alike.
_SPREAD_OF_SUM = 0.3
_SPREAD_OF_SHARES = 0.3
_SPREAD_OF_CACHE = 0.3
_SPREAD_OF_MEMORY = 0.05
_SPREAD_OF_STREAMING = 0.3
# Processes that take turns on our core crowd its caches. This is per share of time spent waiting.
_DOUBT_OF_CONTENTION = 0.2
# A step shorter than a time slice may never win its caches back, which the probes do at once.
_BIAS_OF_CONTENTION = 0.6
_TIME_SLICE_US = 4000
_SLOWEST_ROUND = math.log(3)
_CLOSE_TO_THE_FLOOR = 0.04
# A step whose time scatters less than this is paced by a clock, not by the core.
_CLOCK_BOUND_SPREAD = 0.01
_MOST_CLOCK_BOUND_SPREAD = 0.05  # however much the probes scatter
# Probes drift up to 2.2 times apart by themselves; tracemalloc parts them 4.7 times.
_DISAGREEMENT = 3.5

Side = Sequence[Timing]


def corrected_difference(
    new: Side, old: Side, metric: str, noise: Noise, *, allocated_bytes: float, by_floor: bool
) -> Estimate:
    """The log ratio of the sides. `by_floor` suits sides that had time to reach their best."""
    reference = _reference(new, old)
    if not reference or old[0].device_us or not _follows_probes(new, old, reference):
        ours, theirs = ([real_score(one, metric) for one in side] for side in (new, old))
        return difference(ours, theirs, noise)
    names = list(reference)
    has_memory = all(sample.memory_bytes_per_us for sample in (*new, *old))
    prior = _prior(names, old, _streaming_share(old, allocated_bytes) if has_memory else 0.0)
    now, before = (
        [_rounds(one, names, has_memory=has_memory) for one in side] for side in (new, old)
    )
    levelled = level(now, before, prior)
    crowding = contention(new) - contention(old)
    doubt = math.hypot(levelled.error, _DOUBT_OF_CONTENTION * crowding)
    usual = difference(levelled.new, levelled.old, noise, doubt)
    estimate = pooled(usual, floor_difference(now, before, prior)) if by_floor else usual
    # Both estimates share this error, so pooling them must not shrink it.
    error = math.hypot(estimate.error, levelled.error_between_states)
    exposure = min(1.0, _TIME_SLICE_US / median_us(old, "wall_us"))
    return replace(estimate, error=error, bias=_BIAS_OF_CONTENTION * exposure * crowding)


def reached_floor(side: Side) -> bool:
    return gap([_rounds(sample, [], has_memory=False) for sample in side]) <= _CLOSE_TO_THE_FLOOR


def disagreement(new: Side, old: Side) -> str | None:
    """Why the probes show something other than a faster or slower core, if they do."""
    reference = _reference(new, old)
    ratios = {
        name: median(median(s.probes_us[name]) for s in new) / usual_us
        for name, usual_us in reference.items()
        if name not in CACHE_PROBES  # strangers alone can slow these fivefold
    }
    if not ratios or max(ratios.values()) <= _DISAGREEMENT * min(ratios.values()):
        return None
    figures = ", ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items())
    return (
        f"the speed probes disagree ({figures} the baseline's), so a tracer or another library "
        "version is in play; remove it, or record again with --opprof-update"
    )


def _reference(new: Side, old: Side) -> dict[str, float]:
    parts = [part for sample in (*new, *old) for part in parts_of(sample)]
    names = [name for name in old[0].probes_us if all(name in part.probes_us for part in parts)]
    return {name: median(median(s.probes_us[name]) for s in old) for name in names}


def _slowness(sample: Timing, reference: dict[str, float]) -> np.ndarray:
    """For each round, the log of how much slower the core was than the reference."""
    logs = [np.log(np.divide(sample.probes_us[name], us)) for name, us in reference.items()]
    # The median, so that one probe upset by the step or by memory layout does not count.
    return np.asarray(np.median(logs, axis=0))


def _follows_probes(new: Side, old: Side, reference: dict[str, float]) -> bool:
    parts = [part for sample in old for part in parts_of(sample)]
    steps = log_spread(np.concatenate([steps_us(part, "wall_us") for part in parts]))
    probes = log_spread(np.exp(np.concatenate([_slowness(part, reference) for part in parts])))
    # On a calm core, compute can be as steady as a clock. On a disturbed one it is not.
    now = median(log_spread(steps_us(sample, "wall_us")) for sample in new)
    return max(steps, now) > max(_CLOCK_BOUND_SPREAD, min(probes / 4, _MOST_CLOCK_BOUND_SPREAD))


def _streaming_share(old: Side, allocated_bytes: float) -> float:
    """How much of the step it would take to stream the memory that it allocates."""
    bytes_per_us = fmean(sample.memory_bytes_per_us or 0 for sample in old)
    return min(1.0, allocated_bytes / bytes_per_us / median_us(old, "wall_us"))


def _prior(names: list[str], old: Side, streaming: float) -> Prior:
    """Time on the CPU follows the probes alike, and the streaming share follows memory."""
    on_cpu = fmean(min(1, median(np.divide(s.cpu_us, steps_us(s, "wall_us")))) for s in old)
    count = len(names)
    even = np.full(count, 1 / count)
    cache = np.array([name in CACHE_PROBES for name in names])
    covariance = np.zeros((count + 1, count + 1))
    covariance[:-1, :-1] = (
        _SPREAD_OF_SUM**2 * np.outer(even, even)
        + _SPREAD_OF_SHARES**2 * (np.eye(count) - 1 / count)
        + _SPREAD_OF_CACHE**2 * np.diag(cache)
    )
    covariance[-1, -1] = _SPREAD_OF_MEMORY**2 + (_SPREAD_OF_STREAMING * streaming) ** 2
    return Prior(
        slopes=np.append(on_cpu * even, streaming),
        covariance=covariance * max(on_cpu, 0.1) ** 2,
        of_cache=cache,
    )


def _rounds(sample: Timing, names: list[str], *, has_memory: bool) -> Rounds:
    memory = -math.log(sample.memory_bytes_per_us or 1) if has_memory else 0.0
    tables = []
    for part in parts_of(sample):
        logs = np.log([steps_us(part, "wall_us"), *(part.probes_us[name] for name in names)])
        # The verdict is about the usual step, and an interrupt can hit any single reading.
        logs[0] = np.minimum(logs[0], median(logs[0].tolist()) + _SLOWEST_ROUND)
        if logs.shape[1] >= 3:
            logs = np.sort([logs[:, :-2], logs[:, 1:-1], logs[:, 2:]], axis=0)[1]
        tables.append(np.vstack([logs, np.full(logs.shape[1], memory)]).T)
    return np.concatenate(tables)
