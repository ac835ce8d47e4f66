"""Measures the most that a device can compute and move.

Other programs only ever add time, so each peak is the best of many short trials.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import median

import torch
from msgspec import Struct

from pytest_opprof.model.timing import Positive
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices import find_device, release_memory
from pytest_opprof.record.devices.base import Device, beyond_the_cache_bytes
from pytest_opprof.record.process_state import torch_threads

Work = Callable[[], object]

MEASURABLE_DTYPES = frozenset({"float64", "float32", "tf32", "float16", "bfloat16"})
# From what fits a core's own cache to more than any last-level cache that one process can fill.
_SIZES_BYTES = [1 << power for power in range(17, beyond_the_cache_bytes().bit_length())]
_SIDES = [128, 256, 512, 1024, 2048, 4096, 8192]
# No larger product is tried after one that takes this long: its rate has levelled off.
_LONG_NS = 10_000_000
_TRIAL_NS = 1_000_000  # shorter than a scheduler's time slice, and far longer than a sync
_MOST_REPEATS = 200
_PASSES = 3  # over all the sizes, so that one bad moment does not spoil any
_ENOUGH_NS = 5_000_000_000  # for all passes, on a machine that is slow or busy
_TRIALS = 3
_SPEED_SIDE = 256  # the smallest product that runs at a core's full rate
_SPEED_TRIALS = 30
_BUSY_SHARE = 0.1  # of the time, spent waiting for a core; an idle machine has about 1%
_BUSY_PROBE_S = 0.05


class MeasuredPeaks(Struct):
    flops_per_s: dict[str, Positive] = {}
    bytes_per_s: dict[int, Positive] = {}
    speed: float = 0.0  # the best that `cpu_speed` could have read meanwhile
    busy: bool = False  # other programs wanted the cores, so these may be too low


def measure_peaks(
    device_name: str, threads: int | None, dtypes: Sequence[str], *, bandwidth: bool
) -> MeasuredPeaks:
    """Leaves torch's random numbers and settings as they were."""
    device, peaks = find_device(device_name), MeasuredPeaks()
    with closing(Clock()) as clock, torch_threads(threads):
        began_ns, waited_ns = clock.wall_ns(), clock.delay_ns()
        for _ in range(_PASSES):
            for dtype in dtypes:
                _raise_flops(peaks, device, dtype)
            if bandwidth:
                _raise_bandwidth(peaks, device)
            if clock.wall_ns() - began_ns > _ENOUGH_NS:
                break
        peaks.busy = clock.delay_ns() - waited_ns > _BUSY_SHARE * (clock.wall_ns() - began_ns)
    release_memory()
    return peaks


def cpu_speed(threads: int | None) -> float:
    """A small product's usual FLOP/s right now. A shared core's changes from second to second."""
    with torch_threads(threads):
        return median(_speeds(_SPEED_TRIALS))


def machine_is_busy() -> bool:
    """Only Linux can tell."""
    with closing(Clock()) as clock:
        waited_ns, until_s = clock.delay_ns(), clock.real_s() + _BUSY_PROBE_S
        while clock.real_s() < until_s:
            pass
        return clock.delay_ns() - waited_ns > _BUSY_SHARE * _BUSY_PROBE_S * 1e9


def float32_precision() -> str:
    """The settings that let a float32 product use fewer bits, and so change its peak."""
    backends = (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None))
    settings = [getattr(backend, "fp32_precision", "") for backend in backends]
    # The older call raises once the newer settings have been used.
    return " ".join(settings) if all(settings) else torch.get_float32_matmul_precision()


def _raise_bandwidth(peaks: MeasuredPeaks, device: Device) -> None:
    floats = torch.ones(_SIZES_BYTES[-1] // 4, dtype=torch.float32, device=device.torch_name)
    for size_bytes in _SIZES_BYTES:
        data = floats[: size_bytes // 4]
        source, target = data.chunk(2)
        # Each moves all of the data once. Which is quicker depends on the device and the size.
        streams: list[Work] = [partial(target.copy_, source), data.sum]
        rate = 1e9 * size_bytes / min(min(_times_ns(device, stream, _TRIALS)) for stream in streams)
        peaks.bytes_per_s[size_bytes] = max(rate, peaks.bytes_per_s.get(size_bytes, 0))


def _raise_flops(peaks: MeasuredPeaks, device: Device, dtype: str) -> None:
    for side in _SIDES:
        time_ns = min(_times_ns(device, _product(device, dtype, side), _TRIALS))
        peaks.flops_per_s[dtype] = max(2e9 * side**3 / time_ns, peaks.flops_per_s.get(dtype, 0))
        if device.type == "cpu":
            peaks.speed = max(peaks.speed, *_speeds(_TRIALS))
        if time_ns > _LONG_NS:
            break


def _speeds(trials: int) -> list[float]:
    times_ns = _times_ns(Device(), _product(Device(), "float32", _SPEED_SIDE), trials)
    return [2e9 * _SPEED_SIDE**3 / time_ns for time_ns in times_ns]


def _product(device: Device, dtype: str, side: int) -> Work:
    # A chip runs faster on constants than on real data.
    values = torch.arange(side * side, dtype=torch.float32, device=device.torch_name).sin_()
    matrix = values.view(side, side)
    if dtype == "tf32":  # by default only convolutions use it
        image = matrix.view(1, side, 1, side).permute(0, 3, 1, 2)
        return partial(torch.conv2d, image, matrix.view(side, side, 1, 1))
    matrix = matrix.to(getattr(torch, dtype))
    return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))


def _times_ns(device: Device, work: Work, trials: int) -> list[float]:
    """On the CPU, less any wait for a core, as a step's time is."""
    # Other threads, or a device, would go on working during the wait.
    alone = device.type == "cpu" and torch.get_num_threads() == 1

    def trial_ns(repeats: int) -> float:
        device.synchronize()
        began_ns, waited_ns = clock.wall_ns(), clock.delay_ns()
        for _ in range(repeats):
            work()
        device.synchronize()
        waited_ns = clock.delay_ns() - waited_ns if alone else 0
        return (clock.wall_ns() - began_ns - waited_ns) / repeats

    with closing(Clock()) as clock:
        # The first call may load a library or fill a cache.
        first_ns = min(trial_ns(1), trial_ns(1))
        if first_ns > _LONG_NS:
            return [first_ns]
        repeats = min(int(_TRIAL_NS / first_ns) + 1, _MOST_REPEATS)
        times_ns = [trial_ns(repeats)]
        while len(times_ns) < trials and repeats * sum(times_ns) < trials * _LONG_NS:
            times_ns.append(trial_ns(repeats))
        return times_ns
