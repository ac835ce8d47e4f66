"""Learns how a step follows the probes, and scores each process as if they had stood still.

A step bound by dispatch follows the Python probe, and one that lives in the shared cache suffers
twice as much as the probe of it. Only differences within a side are used, so a real change
between the sides teaches nothing here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opprof.judge.statistics import Score, median_score, quantiles

# A round counts half when the probes are this much worse than at their best.
_HALF_WEIGHT_AT = 0.1
_BEST_SHARE = 0.05
# A prior's spreads hold for a step whose processes scatter this much, and grow with the scatter.
_USUAL_SCATTER = 0.05
_LEAST_SCATTER = 0.03
# A side has met the states of the core between these shares of its rounds.
_MET_SHARES = (0.05, 0.95)

#: One process. Each row is a round, in logs: the step's time, each probe's, and memory's slowness.
Rounds = np.ndarray


@dataclass(frozen=True)
class Prior:
    """What is assumed of the slopes, until the rounds say otherwise."""

    slopes: np.ndarray
    covariance: np.ndarray
    of_cache: np.ndarray  # which of the probes are of the shared cache


@dataclass(frozen=True)
class Levelled:
    new: list[Score]
    old: list[Score]
    error: float  # of the part of the sides' difference that was put down to the machine
    error_between_states: float  # of any correction, if the sides share no state of the core


def level(new: Sequence[Rounds], old: Sequence[Rounds], prior: Prior) -> Levelled:
    """An analysis of covariance, with a ridge towards the prior."""
    processes = [*new, *old]
    mix = 1.0 + prior.of_cache
    disturbances = [rounds[:, 1:-1] @ mix / mix.sum() for rounds in processes]
    (best,) = quantiles(np.concatenate(disturbances), [_BEST_SHARE])
    means, squares = [], []
    for rounds, disturbance in zip(processes, disturbances, strict=True):
        weights = 1 / (1 + (np.maximum(disturbance - best, 0) / _HALF_WEIGHT_AT) ** 2)
        means.append(weights @ rounds / weights.sum())
        # Unweighted, since disturbed rounds say the most about the slopes.
        apart = rounds - means[-1]
        squares.append(apart.T @ apart / len(rounds))
    sides = (slice(len(new)), slice(len(new), None))
    offsets = np.array(means)
    centres = [offsets[side].mean(axis=0) for side in sides]
    for side, centre in zip(sides, centres, strict=True):
        offsets[side] -= centre
    each = np.array(squares) + offsets[:, :, None] * offsets[:, None, :]
    total = each.sum(axis=0)
    ridge = _USUAL_SCATTER**2 * np.linalg.inv(prior.covariance)

    def fit(sums: np.ndarray) -> np.ndarray:
        wanted = sums[..., 1:, :1] + (ridge @ prior.slopes)[:, None]
        return np.linalg.solve(sums[..., 1:, 1:] + ridge, wanted)[..., 0]

    slopes = fit(total)
    # Each process by the slopes of the others, or the fit would hide how they scatter.
    residuals = offsets[:, 0] - (offsets[:, 1:] * fit(total - each)).sum(axis=1)
    errors = [median_score(one[:, 0] - one[:, 1:] @ slopes).error for one in processes]
    scores = []
    for side, centre in zip(sides, centres, strict=True):
        residuals[side] -= residuals[side].mean()
        values = centre[0] - centre[1:] @ slopes + residuals[side]
        scores.append(list(map(Score, values.tolist(), errors[side])))
    moved = (centres[0] - centres[1])[1:]
    variance = max(residuals @ residuals / max(len(processes) - 2, 1), _LEAST_SCATTER**2)
    leverage = moved @ np.linalg.solve(total[1:, 1:] + ridge, moved)
    between_states = _error_between_states(new, old, prior, slopes)
    return Levelled(scores[0], scores[1], math.sqrt(variance * leverage), between_states)


def _error_between_states(
    new: Sequence[Rounds], old: Sequence[Rounds], prior: Prior, slopes: np.ndarray
) -> float:
    """Across states that neither side has met, the prior may be as right as the learnt slopes.

    Within one state the probes mostly scatter by themselves, which teaches too flat a slope.
    """
    levels = (np.concatenate(side)[:, 1:-1][:, ~prior.of_cache].mean(axis=1) for side in (new, old))
    (low, high), (old_low, old_high) = (quantiles(one, _MET_SHARES) for one in levels)
    discord = abs(float((slopes - prior.slopes)[:-1].sum()))
    return discord * max(0.0, low - old_high, old_low - high)
