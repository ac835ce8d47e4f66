"""The sizes of a sweep do not take turns, so each may meet the machine in another state."""

import itertools

import pytest

from pytest_opprof.judge.growth import fit_time

SIZES = [16, 32, 64, 128]


@pytest.mark.parametrize("per_item_us", [0, 0.2])
def test_a_core_that_halves_its_speed_is_not_growth(per_item_us):
    for states in itertools.product([1, 1.4, 2], repeat=len(SIZES)):
        times_us = [(400 + per_item_us * n) * slow for n, slow in zip(SIZES, states, strict=True)]
        assert fit_time(SIZES, times_us).low <= 1


def test_a_constant_does_not_hide_a_square():
    fit = fit_time(SIZES, [400 + 0.2 * n**2 for n in SIZES])
    assert 1 < fit.low < fit.exponent == 2


def test_the_lower_bound_never_exceeds_the_estimate():
    fit = fit_time(SIZES, [400, 400, 1100, 1200])
    assert fit.low <= fit.exponent < 1
