"""Reads a step's name, and prints its mean time in a plain loop. It knows nothing of pytest."""

import sys
import time

import steps
import torch


def mean_us(step, least_s):
    calls, began_s = 0, time.perf_counter()
    while (spent_s := time.perf_counter() - began_s) < least_s:
        step()
        calls += 1
    return 1e6 * spent_s / calls


torch.set_num_threads(1)
for name in sys.stdin:
    step = getattr(steps, name.strip())()
    mean_us(step, 0.1)
    time_us = mean_us(step, 0.4)
    del step  # with any workers that it has
    print(time_us, flush=True)
