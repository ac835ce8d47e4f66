"""Corrects step times for the core's speed at the moment, as the probes read it."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

import numpy as np

from pytest_opprof.judge.scores import log_spread, real_score
from pytest_opprof.judge.statistics import Score, median_score, quantiles
from pytest_opprof.trace.timing import Timing, probe_us, steps_us

# Steps follow the probes loosely, so this much of any correction counts as error.
_DOUBT = 0.25
# Samples whose probes are this close met the core in one state.
_ALIKE = 1.25
# Strangers that crowd the cache escape the probes, but make a step scatter as well as slow.
_DOUBT_OF_SCATTER = 0.4
# A step whose time scatters less than this is paced by a clock, not by the core.
_CLOCK_BOUND_SPREAD = 0.01
# Probes drift up to 2.2 times apart by themselves; tracemalloc parts them 4.7 times.
_DISAGREEMENT = 3.5


def comparable_scores(
    new: Sequence[Timing], old: Sequence[Timing], metric: str, *, fewest: int
) -> tuple[list[Score], list[Score]]:
    """Both sides' scores at one speed of the core, from at least `fewest` of the new samples."""
    if not old[0].device_us:
        new, old = _in_one_state(new, old, min(fewest, len(new)))
    reference = _reference(new, old)
    if not reference or old[0].device_us or not _follows_probes(new, old, reference):
        return [real_score(s, metric) for s in new], [real_score(s, metric) for s in old]
    return [_corrected(s, reference) for s in new], [_corrected(s, reference) for s in old]


def disagreement(new: Sequence[Timing], old: Sequence[Timing]) -> str | None:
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


def _in_one_state(
    new: Sequence[Timing], old: Sequence[Timing], fewest: int
) -> tuple[Sequence[Timing], Sequence[Timing]]:
    """The samples of the fastest state that both sides met often enough, or else all."""
    new_us, old_us = ([probe_us(sample) or 1.0 for sample in side] for side in (new, old))

    def near(samples: Sequence[Timing], readings_us: list[float], low_us: float) -> list[Timing]:
        pairs = zip(samples, readings_us, strict=True)
        return [sample for sample, us in pairs if low_us <= us <= _ALIKE * low_us]

    for low_us in sorted(new_us + old_us):
        ours, theirs = near(new, new_us, low_us), near(old, old_us, low_us)
        if len(ours) >= fewest and len(theirs) >= min(2, len(old)):
            return ours, theirs
    return new, old


def _reference(new: Sequence[Timing], old: Sequence[Timing]) -> dict[str, float]:
    names = [name for name in old[0].probes_us if all(name in s.probes_us for s in (*new, *old))]
    return {name: median(median(s.probes_us[name]) for s in old) for name in names}


def _slowness(sample: Timing, reference: dict[str, float]) -> np.ndarray:
    """For each round, the log of how much slower the core was than the reference."""
    logs = [np.log(np.divide(sample.probes_us[name], us)) for name, us in reference.items()]
    # The median, so that one probe upset by the step or by memory layout does not count.
    return np.asarray(np.median(logs, axis=0))


def _follows_probes(
    new: Sequence[Timing], old: Sequence[Timing], reference: dict[str, float]
) -> bool:
    steps = log_spread(np.concatenate([steps_us(sample, "wall_us") for sample in old]))
    probes = log_spread(np.exp(np.concatenate([_slowness(sample, reference) for sample in old])))
    # On a calm core, compute can be as steady as a clock. On a disturbed one it is not.
    now = median(log_spread(steps_us(sample, "wall_us")) for sample in new)
    return max(steps, now) > max(_CLOCK_BOUND_SPREAD, probes / 4)


def _corrected(sample: Timing, reference: dict[str, float]) -> Score:
    slowness = _slowness(sample, reference)
    net_us = np.array(steps_us(sample, "wall_us"))
    cpu_us = np.clip(sample.cpu_us, 0, net_us)
    score = median_score(np.log(net_us - cpu_us + cpu_us / np.exp(slowness)))
    low, middle, high = quantiles(np.log(net_us), (0.25, 0.5, 0.75))
    correction = score.value - middle
    return Score(score.value, score.error, _DOUBT * correction - _DOUBT_OF_SCATTER * (high - low))
