"""Compares two sides as if they had met one machine, as far as the probes can tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import fmean, median

import numpy as np

from pytest_opprof.judge.scores import log_spread, median_us, real_score
from pytest_opprof.judge.statistics import (
    Estimate,
    Noise,
    Score,
    difference,
    median_score,
    pooled,
    quantiles,
)
from pytest_opprof.trace.timing import CALM, Timing, probe_us, steps_us

# Steps follow the probes loosely, so this much of a correction counts as error.
_DOUBT_WITHIN_A_STATE = 0.125
_DOUBT_ACROSS_STATES = 0.25
_DOUBT_OF_MEMORY = 0.5
# Strangers that crowd the cache escape the probes, but make a step scatter as well as slow.
_DOUBT_OF_SCATTER = 0.2
# So do processes that take turns on our core. This is per share of time spent waiting for it.
_DOUBT_OF_CONTENTION = 0.2
# A step whose time scatters less than this is paced by a clock, not by the core.
_CLOCK_BOUND_SPREAD = 0.01
_MOST_CLOCK_BOUND_SPREAD = 0.05  # however much the probes scatter
# Probes drift up to 2.2 times apart by themselves; tracemalloc parts them 4.7 times.
_DISAGREEMENT = 3.5

Side = Sequence[Timing]
#: Rounds from one state of the core, each with the whole sample that they came from.
Parts = list[tuple[Timing, Timing]]


def corrected_difference(
    new: Side, old: Side, metric: str, noise: Noise, *, allocated_bytes: float, fewest: int
) -> Estimate:
    """The log ratio of the sides, from at least `fewest` of the new samples."""
    reference = _reference(new, old)
    if not reference or old[0].device_us or not _follows_probes(new, old, reference):
        ours, theirs = ([real_score(one, metric) for one in side] for side in (new, old))
        return difference(ours, theirs, noise)
    streaming = _streaming_share(new, old, allocated_bytes)

    def compare(sides: tuple[Parts, Parts], doubt: float) -> Estimate:
        ours, theirs = (
            [_corrected(part, sample, reference, streaming, doubt) for part, sample in side]
            for side in sides
        )
        return difference(ours, theirs, noise)

    states = _common_states(new, old)
    if len({id(sample) for ours, _ in states for _, sample in ours}) >= min(fewest, len(new)):
        return functools.reduce(pooled, (compare(one, _DOUBT_WITHIN_A_STATE) for one in states))
    whole = ([(one, one) for one in new], [(one, one) for one in old])
    return compare(whole, _DOUBT_ACROSS_STATES)


def disagreement(new: Side, old: Side) -> str | None:
    """Why the probes show something other than a faster or slower core, if they do."""
    reference = _reference(new, old)
    ratios = {
        name: median(median(s.probes_us[name]) for s in new) / usual_us
        for name, usual_us in reference.items()
    }
    if not ratios or max(ratios.values()) <= _DISAGREEMENT * min(ratios.values()):
        return None
    figures = ", ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items())
    return (
        f"the speed probes disagree ({figures} the baseline's), so a tracer or another library "
        "version is in play; remove it, or record again with --opprof-update"
    )


def _parts(sample: Timing) -> list[Timing]:
    return [sample, sample.disturbed] if sample.disturbed else [sample]


def _common_states(new: Side, old: Side) -> list[tuple[Parts, Parts]]:
    """Both sides' calm rounds, and both sides' slow ones, where both have enough."""
    levels_us = sorted(probe_us(part) or 1.0 for one in (*new, *old) for part in _parts(one))

    def between(side: Side, low_us: float) -> Parts:
        found = (
            ([part for part in _parts(one) if 1 <= (probe_us(part) or 1) / low_us <= CALM], one)
            for one in side
        )
        return [(parts[0], sample) for parts, sample in found if parts]

    states: list[tuple[Parts, Parts]] = []
    covered_us = 0.0
    for low_us in levels_us:
        if low_us > covered_us and len(states) < 2:
            ours, theirs = between(new, low_us), between(old, low_us)
            if ours and len(theirs) >= min(2, len(old)):
                states.append((ours, theirs))
                covered_us = CALM * low_us
    return states


def _reference(new: Side, old: Side) -> dict[str, float]:
    parts = [part for sample in (*new, *old) for part in _parts(sample)]
    names = [name for name in old[0].probes_us if all(name in part.probes_us for part in parts)]
    return {name: median(median(s.probes_us[name]) for s in old) for name in names}


def _slowness(sample: Timing, reference: dict[str, float]) -> np.ndarray:
    """For each round, the log of how much slower the core was than the reference."""
    logs = [np.log(np.divide(sample.probes_us[name], us)) for name, us in reference.items()]
    # The median, so that one probe upset by the step or by memory layout does not count.
    return np.asarray(np.median(logs, axis=0))


def _follows_probes(new: Side, old: Side, reference: dict[str, float]) -> bool:
    parts = [part for sample in old for part in _parts(sample)]
    steps = log_spread(np.concatenate([steps_us(part, "wall_us") for part in parts]))
    probes = log_spread(np.exp(np.concatenate([_slowness(part, reference) for part in parts])))
    # On a calm core, compute can be as steady as a clock. On a disturbed one it is not.
    now = median(log_spread(steps_us(sample, "wall_us")) for sample in new)
    return max(steps, now) > max(_CLOCK_BOUND_SPREAD, min(probes / 4, _MOST_CLOCK_BOUND_SPREAD))


def _streaming_share(new: Side, old: Side, allocated_bytes: float) -> float:
    """How much of the step it would take to stream the memory that it allocates."""
    if not all(sample.memory_bytes_per_us for sample in (*new, *old)):
        return 0.0
    bytes_per_us = fmean(sample.memory_bytes_per_us or 0 for sample in old)
    return min(1.0, allocated_bytes / bytes_per_us / median_us(old, "wall_us"))


def _corrected(
    part: Timing, sample: Timing, reference: dict[str, float], streaming: float, doubt: float
) -> Score:
    net_us = np.array(steps_us(part, "wall_us"))
    cpu_us = np.clip(part.cpu_us, 0, net_us)
    score = median_score(np.log(net_us - cpu_us + cpu_us / np.exp(_slowness(part, reference))))
    low, middle, high = quantiles(np.log(net_us), (0.25, 0.5, 0.75))
    for_memory = streaming * math.log(sample.memory_bytes_per_us or 1)
    parts = _parts(sample)
    contention = sum(sum(one.delay_us) for one in parts) / sum(sum(one.wall_us) for one in parts)
    # Every term falls as the machine gets worse, and only the sides' difference counts.
    bias = (
        doubt * (score.value - middle)
        + _DOUBT_OF_MEMORY * for_memory
        - _DOUBT_OF_SCATTER * (high - low)
        - _DOUBT_OF_CONTENTION * contention
    )
    return Score(score.value + for_memory, score.error, bias)
