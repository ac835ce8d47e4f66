"""The doctor's runs, in order, and the right answers that they are held against."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec import Struct

from pytest_opprof.doctor.doctor_runs import Project, Run, find_device
from pytest_opprof.model.units import format_change, format_us

_SIDE = 256  # of the known steps' matrices
_PRODUCT_FLOPS, _MATRIX_BYTES = 2 * _SIDE**3, 4 * _SIDE**2
_TIMER_AGREEMENT = 0.1  # the two are read at different moments, and clocks move by some percent
_NINE_IN_TEN = 1.28  # standard deviations, for one pair
_NINE_IN_TEN_THRICE = 1.82  # for all three further processes of a stored check
_PAIRED_TOLERANCE, _STORED_THRESHOLD = 0.05, 0.15  # the defaults; the second has the rule's margin
_TOO_NOISY = 0.5  # for pairs; such a gate would miss most real regressions

_NO_FIGURE = ("unmeasured", "not_compared")
_REPORT = "Please report it, with the output of `opprof doctor --json`"
_QUIETER = "Stop other work on this machine, or lock the device's clocks, and try again"
_TRACING = (
    "Close other profilers and monitors, such as Nsight and DCGM, allow this user to profile the "
    "device, and use a torch whose tracing library fits the driver"
)


class Check(Struct):
    name: str
    ok: bool
    detail: str  # of one that failed, with its cure


class _Failed(Exception):
    """The message is the detail."""


def _checked(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, check())
    except _Failed as failure:
        return Check(name, False, str(failure))


def _result(run: Run, name: str) -> dict[str, Any]:
    test, result = name.partition(" ")[0], run.results.get(name)
    if result is None or (result["verdict"] in _NO_FIGURE and test in run.errors):
        raise _Failed(f"{run.why_missing(test)}. Check that torch works on this device")
    if result["verdict"] in _NO_FIGURE:
        about_tracing = "profiler" in result["reason"] or "kernel" in result["reason"]
        raise _Failed(result["reason"] + f". {_TRACING}" * about_tracing)
    return result


def _expect(run: Run, name: str, **right: int) -> str:
    result = _result(run, name)
    for count, value in right.items():
        if result[count] != value:
            cure = _TRACING if count == "kernel_count" else _REPORT
            raise _Failed(f"{count} is {result[count]}, and should be {value}. {cure}")
    return ", ".join(f"{count} is {value:,}" for count, value in right.items())


def check_known_steps(run: Run, project: Project, device: str) -> Iterator[Check]:
    device_type = device.partition(":")[0]
    has_kernels = device_type not in ("cpu", "mps", "hpu")

    def kernels(count: int) -> dict[str, int]:
        return {"kernel_count": count} if has_kernels or device_type == "cpu" else {}

    def busy_time() -> str:
        busy_us, event_us = _result(run, "test_event_timer")["time_us"], project.event_us()
        figures = f"{format_us(busy_us)}, and {format_us(event_us or 0)} by the device's own timer"
        if not event_us or abs(busy_us / event_us - 1) > _TIMER_AGREEMENT:
            raise _Failed(f"{figures}. {_QUIETER}")
        return figures

    def backward() -> str:
        figures = _expect(run, "test_backward", flops=2 * _PRODUCT_FLOPS)
        lines = {row.name: row.source for row in project.stored_operators("test_backward")}
        if not lines.get("MmBackward0") or lines["MmBackward0"] != lines.get("aten::mm"):
            raise _Failed(f"MmBackward0 does not have its forward operator's line. {_REPORT}")
        return f"{figures}, and MmBackward0 has its line"

    def cpu_first() -> str:
        _expect(run, "test_cpu_first", kernel_count=1)
        _expect(run, "test_counts two kernels", **kernels(2))
        return "both were measured"

    def replays() -> str:
        kernels = _result(run, replayed)["kernel_count"]
        if replayed in run.errors:
            raise _Failed(f"{run.errors[replayed]}. {_REPORT}")
        return f"it ran {kernels} kernels, and its result could be read"

    def thirty_profiles() -> str:
        for number in range(30):
            _expect(run, f"test_thirty_profiles {number}", **kernels(1))
        return "none lost its kernel"

    two = "test_counts two kernels"
    if kernels(2):
        yield _checked("kernels", lambda: _expect(run, two, **kernels(2)))
    yield _checked("FLOPs", lambda: _expect(run, "test_counts product", flops=_PRODUCT_FLOPS))
    yield _checked("syncs", lambda: _expect(run, "test_counts read", syncs=1))
    if device_type in ("cpu", "cuda"):
        both = dict.fromkeys(("allocated_bytes", "peak_bytes"), 2 * _MATRIX_BYTES)
        yield _checked("bytes", lambda: _expect(run, two, **both))
    if has_kernels and ("test_event_timer" in run.results or "test_event_timer" in run.errors):
        yield _checked("busy time", busy_time)
    yield _checked("backward", backward)
    compiled = {"flops": _PRODUCT_FLOPS, "graph_breaks": 0, "recompiles": 0}
    yield _checked("compiled step", lambda: _expect(run, "test_compiled", **compiled))
    whole, replayed = (
        f"test_compiled_in_mode[{mode}]" for mode in ("fullgraph", "reduce-overhead")
    )
    yield _checked("fullgraph", lambda: _expect(run, whole, **compiled))
    if replayed in run.results or replayed in run.errors:
        yield _checked("reduce-overhead", replays)
    if device_type == "cuda":
        yield _checked("captured graph", lambda: _expect(run, "test_graph", kernel_count=2))
    if device_type != "cpu":
        yield _checked("CPU test first", cpu_first)
    yield _checked("30 profiles", thirty_profiles)


def check_gate(kind: str, run: Run) -> Iterator[Check]:
    def unchanged() -> str:
        results = _unchanged(run)
        if failed := [result for result in results if result["fails"]]:
            raise _Failed(f"a false alarm: {failed[0]['reason']}. {_QUIETER}")
        return f"{len(results)} of {len(results)} passed"

    def planted(test: str = "test_planted") -> str:
        result = _result(run, test)
        if result["verdict"] != "regressed":
            raise _Failed(f"{result['verdict']}: {result['reason']}. {_QUIETER}")
        return f"caught at {format_change(result['change'] or 0)}"

    yield _checked(f"unchanged, {kind}", unchanged)
    yield _checked(f"slowdown, {kind}", planted)
    if "test_large" in run.results or "test_large" in run.errors:
        yield _checked(f"60% of the memory, {kind}", lambda: planted("test_large"))


def check_noise(stored: Run, paired: Run) -> Check:
    def noise() -> str:
        by_pairs = (1 + _PAIRED_TOLERANCE) * math.exp(_NINE_IN_TEN * _spread(paired)) - 1
        by_samples = (1 + _STORED_THRESHOLD) * math.exp(_NINE_IN_TEN_THRICE * _spread(stored)) - 1
        figures = (
            f"expect to catch {by_pairs:+.0%} in a paired run, {by_pairs + _PAIRED_TOLERANCE:+.0%} "
            f"in a check, and {by_samples:+.0%} by stored samples"
        )
        if by_pairs > _TOO_NOISY:
            raise _Failed(f"{figures}. {_QUIETER}")
        return figures

    return _checked("noise", noise)


def _unchanged(run: Run) -> list[dict[str, Any]]:
    results = [_result(run, f"test_unchanged[{copy}]") for copy in range(6)]
    if uncompared := [result for result in results if result["change"] is None]:
        raise _Failed(f"time was not compared: {uncompared[0]['reason']}. {_REPORT}")
    return results


def _spread(run: Run) -> float:
    """How far unchanged code reads from no change."""
    return math.sqrt(fmean(math.log1p(one["change"]) ** 2 for one in _unchanged(run)))


# Stored samples on a shared machine miss less than this now and then, and the doctor must not.
_PLANTED_FOR_STORED, _PLANTED_FOR_PAIRS = 4, 2


@contextmanager
def examine(device: str | None) -> Iterator[tuple[str, Iterator[Check]]]:
    """The device, and its checks as each run ends."""
    with tempfile.TemporaryDirectory(prefix="opprof-doctor-") as name:
        device = device or find_device(Path(name, "device"))
        yield device, _checks(Path(name), device)


def _checks(folder: Path, device: str) -> Iterator[Check]:
    known, old, new = (Project(folder / name, device) for name in ("known", "old", "new"))
    known.copy("known_steps.py")
    counted = known.run("--opprof-update", "--opprof-runs=1")
    yield from (checks := list(check_known_steps(counted, known, device)))
    if not any(check.ok for check in checks):
        return  # nothing can be measured, and the gates would only say so again

    old.copy("timed_steps.py")
    old.run("--opprof-update")
    new.copy("timed_steps.py", _PLANTED_FOR_STORED)
    stored = new.run("--opprof-stored-only", f"--opprof-baselines={old.folder / 'baselines'}")
    yield from check_gate("stored", stored)

    new.copy("timed_steps.py", _PLANTED_FOR_PAIRS)
    paired = new.run(f"--opprof-against={old.folder}")
    yield from check_gate("paired", paired)
    yield check_noise(stored, paired)
