"""The test file of each project that the trial builds. `plan.py` beside it says what to run."""

import pytest
import torch
from plan import SLOWDOWNS
from workloads import HELD_OUT, TUNING, slowed


@pytest.fixture(params=SLOWDOWNS)
def step(request):
    torch.manual_seed(0)
    build = (TUNING | HELD_OUT)[request.param.partition("-")[0]]
    return slowed(build(), SLOWDOWNS[request.param])


def test_opprof(opprof, step):
    opprof(step)


def test_benchmark(benchmark, step):
    torch.set_num_threads(1)  # as opprof does, so that both time the same thing
    benchmark(step)
