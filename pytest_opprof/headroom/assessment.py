"""The least time that a step's operators could take, and where the rest of its time goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from pytest_opprof.count.counting import IncompleteProfile
from pytest_opprof.count.flops.tally import BARE_KERNELS
from pytest_opprof.headroom.published_peaks import published_peaks
from pytest_opprof.headroom.remedies import find_remedies
from pytest_opprof.headroom.typical_step import Call, Task, TypicalStep, typical_step
from pytest_opprof.model.headroom import Bound, Headroom, Peaks, Place
from pytest_opprof.traces.events import Trace

OUTSIDE = "outside operators"
IDLE = "device idle"
# About what it costs to call an operator from Python, or to launch a kernel.
_OVERHEAD_US = 5
_MOST_PLACES = 50


class _Sum(Struct):
    """Of some calls, under the profiler."""

    calls: int = 0
    tasks: int = 0
    flops: int = 0
    size_bytes: int = 0
    compute_us: float = 0.0  # the limits of the tasks that arithmetic bounds
    memory_us: float = 0.0
    uncapped_us: float = 0.0
    spare_us: float = 0.0

    @property
    def limit_us(self) -> float:
        return self.compute_us + self.memory_us

    @property
    def bound(self) -> Bound:
        if self.limit_us <= min(_OVERHEAD_US * self.tasks, self.spare_us):
            return "overhead"
        return "compute" if self.compute_us > self.memory_us else "memory"

    def add(self, call: Call, peaks: Peaks, unmodelled_us: dict[str, float]) -> None:
        unknown = [task for task in call.tasks if not _has_model(task, peaks)]
        for task in unknown:
            unmodelled_us[f"{task.op} ({task.dtype})" if task.flops else task.op] += task.time_us
        if unknown and len(unknown) == len(call.tasks):
            return
        self.calls += 1
        left_us = call.time_us - sum(task.time_us for task in unknown)
        for task in call.tasks:
            if task.size_bytes is None or not _has_model(task, peaks):
                continue
            rate = peaks.flops_per_s.get(task.dtype)
            compute_us = 1e6 * task.flops / rate if rate else 0.0
            memory_us = 1e6 * task.size_bytes / peaks.bandwidth(task.size_bytes)
            # What has been done is possible: the data was in a cache, or two inputs were one.
            limit_us = min(max(compute_us, memory_us), task.time_us)
            self.compute_us += limit_us * (compute_us > memory_us)
            self.memory_us += limit_us * (compute_us <= memory_us)
            self.uncapped_us += max(compute_us, memory_us)
            self.tasks += 1
            self.flops += task.flops
            self.size_bytes += task.size_bytes
            left_us -= limit_us
        self.spare_us += max(left_us, 0)


def _has_model(task: Task, peaks: Peaks) -> bool:
    return task.size_bytes is not None and (not task.flops or task.dtype in peaks.flops_per_s)


def assess(step: TypicalStep, peaks: Peaks, wall_us: float | None = None) -> Headroom:
    """`wall_us` is a step's time without the profiler, where that is known."""
    wall_us = wall_us or step.wall_us
    sums: dict[tuple[str, str, str], _Sum] = defaultdict(_Sum)
    unmodelled_us: dict[str, float] = defaultdict(float)
    lines = {call.optimizer: line for call in step.calls if (line := call.detail("source"))}
    for call in step.calls:
        key = (call.op, call.detail("source"), call.detail("module"))
        if call.optimizer:  # one place, whichever operators it is made of
            key = (call.optimizer, lines.get(call.optimizer, ""), "")
        sums[key].add(call, peaks, unmodelled_us)
    sums[OUTSIDE, "", ""].spare_us = step.outside_us
    unmodelled_us[BARE_KERNELS] += step.bare_kernels_us

    working_us = min(step.busy_us, wall_us) if step.on_device else wall_us
    least_us = sum(one.limit_us for one in sums.values())
    limit_us = min(least_us, working_us)
    above_us = sum(one.spare_us for one in sums.values()) + sum(unmodelled_us.values())
    ratio = working_us / (least_us + above_us or 1)
    # A step that was slower under the profiler had that cost in its time above the limit. One that
    # was quicker there met a quicker machine, in all of its time alike.
    scale = ratio if ratio >= 1 or not above_us else (working_us - limit_us) / above_us
    places = [
        Place(
            *key,
            one.bound,
            one.limit_us * limit_us / least_us if least_us else 0.0,
            one.spare_us * scale + one.limit_us * max(ratio - 1, 0),
            one.calls,
            one.flops,
            one.size_bytes,
        )
        for key, one in sums.items()
        if one.tasks or one.spare_us * scale
    ]
    if wall_us > working_us:
        places.append(Place(IDLE, "", "", "overhead", 0.0, wall_us - working_us))
    places.sort(key=lambda place: (-place.gain_us, -place.limit_us))
    longest_first = sorted(unmodelled_us.items(), key=lambda item: -item[1])
    headroom = Headroom(
        wall_us,
        limit_us,
        sum(one.uncapped_us for one in sums.values()),
        places[:_MOST_PLACES],
        {name: time_us * scale for name, time_us in longest_first if time_us},
        find_remedies(step, wall_us, ratio),
        peaks,
    )
    if headroom.unmodelled_us and not least_us:
        headroom.limit_us = headroom.uncapped_us = None
        headroom.notes.append("none of its work has a model")
    if headroom.beats_peaks:
        headroom.notes.append(
            f"it ran {headroom.uncapped_fraction:.1f} times as fast as the peaks allow, so it is "
            "taken to be at its limit: its inputs are shared or cached, or the peaks are too low"
        )
    return headroom


EVERY_DTYPE = ""


def headroom_of_file(
    trace: Trace, flops_per_s: Mapping[str, float] | None = None, bytes_per_s: float | None = None
) -> Headroom:
    """Figures that are given replace the published ones."""
    try:
        step = typical_step(trace)
    except IncompleteProfile as error:
        return Headroom(notes=[str(error)])
    given = dict(flops_per_s or {})
    if rate := given.pop(EVERY_DTYPE, None):
        given = dict.fromkeys(step.dtypes, rate) | given
    peaks = published_peaks(trace.device_model)
    if peaks is None and not (flops_per_s and bytes_per_s):
        return Headroom(
            notes=[
                f"the peaks of {trace.device_model or 'its device'} are not known; run opprof "
                "summary with --peak-tflops and --peak-gb-per-s"
            ]
        )
    peaks = peaks or Peaks("", {}, {})
    if flops_per_s or bytes_per_s:
        peaks.origin = ", and otherwise ".join(filter(None, ["as given", peaks.origin]))
    rates = peaks.flops_per_s | given
    peaks.flops_per_s = {dtype: rates[dtype] for dtype in sorted(step.dtypes & rates.keys())}
    peaks.bytes_per_s = {0: bytes_per_s} if bytes_per_s else peaks.bytes_per_s
    headroom = assess(step, peaks)
    for dtype in sorted(step.dtypes - rates.keys()):
        headroom.notes.append(f"the peak for {dtype} is not known; give --peak-tflops={dtype}=N")
    return headroom
