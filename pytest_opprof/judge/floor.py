"""Compares the sides' fastest stretches.

Strangers only ever add time. A step that lives in the shared cache can take from one to ten times
its best, and yet return to that best within a few percent whenever they pause.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytest_opprof.judge.sensitivity import Prior, Rounds
from pytest_opprof.judge.statistics import Estimate

_LEAST_ERROR = 0.02
# So much of each sign that a side fell short of its floor counts as error.
_DOUBT_OF_GAP = 0.25
_DOUBT_OF_CORE = 0.25
_DOUBT_OF_CACHE = 0.4
_DOUBT_OF_MEMORY = 0.5
_FREEDOM = 20


def gap(side: Sequence[Rounds]) -> float:
    """How far the third best process stayed above the best: little, if that is the floor."""
    bests = sorted(float(rounds[:, 0].min()) for rounds in side)
    return bests[min(2, len(bests) - 1)] - bests[0]


def floor_difference(new: Sequence[Rounds], old: Sequence[Rounds], prior: Prior) -> Estimate:
    ours, theirs = (np.sort([rounds.min(axis=0) for rounds in side], axis=0) for side in (new, old))
    # The readings have floors too, which differ if the machine was never at its best for one side.
    moved = (ours[:2].mean(axis=0) - theirs[:2].mean(axis=0))[1:]
    probes, on_cpu = moved[:-1], prior.slopes[:-1].sum()
    core = on_cpu * float(np.median(probes[~prior.of_cache]))
    cache = on_cpu * float(probes[prior.of_cache].mean()) if prior.of_cache.any() else 0.0
    error = math.hypot(
        _LEAST_ERROR,
        _DOUBT_OF_GAP * gap(new),
        _DOUBT_OF_GAP * gap(old),
        _DOUBT_OF_CORE * core,
        _DOUBT_OF_CACHE * cache,
        _DOUBT_OF_MEMORY * prior.slopes[-1] * moved[-1],
    )
    return Estimate(float(ours[0, 0] - theirs[0, 0] - core), error, _FREEDOM)
