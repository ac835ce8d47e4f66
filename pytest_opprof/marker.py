"""The `perf` marker: its arguments, and how configuration, markers and overrides merge."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import pytest

from pytest_opprof.failing import fail
from pytest_opprof.model.metrics import BUDGETS, METRICS
from pytest_opprof.model.sweeps import FEWEST_SIZES, SWEPT, SweepPoint
from pytest_opprof.record.plan import Plan

DEVICE_TYPES = ("cpu", "cuda", "xpu", "npu", "mps", "mtia", "hpu")


class InvalidArgument(ValueError):
    pass


@dataclass(frozen=True)
class Argument:
    ini_type: Literal["bool", "int", "float", "string"] | None
    expected: str
    accepts: Callable[[Any], bool]
    help: str = ""
    optional: bool = False  # None is valid, and undoes an outer setting


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _time(help: str) -> Argument:
    return Argument("float", "a number above 0", is_positive, help, True)


def _amount(help: str) -> Argument:
    return Argument("float", "a number, 0 or more", lambda v: _is_number(v) and v >= 0, help, True)


def _whole(least: int, help: str, *, optional: bool = False) -> Argument:
    def accepts(value: Any) -> bool:
        return _is_number(value) and isinstance(value, numbers.Integral) and int(value) >= least

    return Argument("int", f"a whole number, {least} or more", accepts, help, optional)


def _is_fraction(value: Any) -> bool:
    return value is None or (_is_number(value) and value >= 0)


def _is_tolerance(value: Any) -> bool:
    return all(map(_is_fraction, value.values() if isinstance(value, Mapping) else [value]))


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool)


def _is_functions(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        hasattr(inspect.unwrap(one), "__code__") for one in value
    )


ARGUMENTS: dict[str, Argument] = {
    **{
        name: (_time if metric.is_time else _amount)(f"limit on a step's {metric.words}")
        for name, metric in BUDGETS.items()
    },
    "tolerance": Argument(
        "float",
        "a fraction such as 0.1, or a dict of fractions by metric",
        _is_tolerance,
        "accepted slowdown, as a fraction",
    ),
    "items": Argument(None, "a number above 0", is_positive, optional=True),
    "wait": _whole(0, "idle steps in each profiler cycle"),
    "warmup": _whole(0, "warm-up steps in each profiler cycle"),
    "active": _whole(1, "recorded steps in each profiler cycle"),
    "repeat": _whole(1, "profiler cycles"),
    "skip_first": _whole(0, "steps before the first profiler cycle"),
    "skip_first_wait": Argument(
        "int",
        "0 or 1",
        lambda value: isinstance(value, int) and value >= 0,
        "1 drops the first cycle's wait",
    ),
    "max_steps": _whole(1, "cap on a measurement's steps in one process", optional=True),
    "runs": _whole(1, ""),
    "enabled": Argument(None, "True or False", _is_bool),
    "device": Argument(
        "string",
        'a device such as "cpu", "cuda" or "cuda:1"',
        lambda value: re.fullmatch(r"[a-z_]+(:\d+)?", str(value)) is not None,
        "the device to measure on",
        optional=True,
    ),
    "threads": _whole(1, "torch's CPU threads while measuring; 0 leaves them", optional=True),
    "cold_cache": Argument("bool", "True or False", _is_bool, "flush the cache between steps"),
    "explain": Argument("bool", "True or False", _is_bool, "run steps that find lines and modules"),
    "compile_time": Argument(
        "bool", "True or False", _is_bool, "gate the time to compile with empty caches"
    ),
    "lines": Argument(None, "a list of Python functions", _is_functions),
    "ranges": Argument(
        "string",
        '"nvtx" or "itt"',
        lambda value: value in ("nvtx", "itt"),
        "run extra steps with nvtx or itt ranges, for Nsight Systems or VTune",
        optional=True,
    ),
    "profiler": Argument(
        None, "a dict of torch.profiler.profile's options", lambda v: isinstance(v, Mapping)
    ),
}


def check_name(name: object, valid: Iterable[str], what: str) -> None:
    valid = list(valid)
    if name not in valid:
        nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0)[0]
        raise InvalidArgument(f"unknown {what} {name!r}; did you mean {nearest!r}?")


def check_arguments(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        check_name(name, ARGUMENTS, "argument")
        argument = ARGUMENTS[name]
        if not (value is None and argument.optional) and not argument.accepts(value):
            raise InvalidArgument(f"{name} must be {argument.expected}, not {value!r}")
        if name == "tolerance" and isinstance(value, Mapping):
            for metric in value:
                check_name(metric, METRICS, "tolerance metric")
        if name == "device" and value is not None:
            # Other names may belong to a third-party backend; a near miss is a typo.
            device_type = str(value).partition(":")[0]
            if device_type == "gpu":
                raise InvalidArgument("unknown device 'gpu'; did you mean 'cuda'?")
            if difflib.get_close_matches(device_type, DEVICE_TYPES, cutoff=0.8):
                check_name(device_type, DEVICE_TYPES, "device")


_PLAN_FIELDS = {field.name for field in dataclasses.fields(Plan)}


@dataclass(frozen=True)
class Options:
    plan: Plan
    budgets: dict[str, float]
    tolerances: dict[str, float | None]
    runs: int | None
    enabled: bool
    items: float | None = None  # that one step processes
    sweep: SweepPoint | None = None


def uses_fixture(item: pytest.Item) -> bool:
    return "opprof" in getattr(item, "fixturenames", ())


def is_perf_test(item: pytest.Item) -> bool:
    markers = list(item.iter_markers("perf"))
    enabled = next((m.kwargs["enabled"] for m in markers if "enabled" in m.kwargs), True)
    return enabled is not False and (bool(markers) or uses_fixture(item))


def options_for(
    item: pytest.Item,
    defaults: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Options:
    """Fails the test if they are invalid."""
    markers = list(item.iter_markers("perf"))
    try:
        if any(marker.args for marker in markers):
            raise InvalidArgument("perf takes keyword arguments only, as in perf(budget_us=800)")
        return _merge([defaults or {}, *(m.kwargs for m in reversed(markers)), overrides or {}])
    except InvalidArgument as error:
        fail(f"{item.nodeid}: {error}")


def _merge(layers: list[Mapping[str, Any]]) -> Options:
    merged: dict[str, Any] = {}
    tolerances: dict[str, Any] = {}
    profiler: dict[str, Any] = {}
    for layer in layers:
        check_arguments(layer)
        merged |= layer
        profiler |= layer.get("profiler", {})
        if "tolerance" in layer:
            value = layer["tolerance"]
            tolerances |= (
                value if isinstance(value, Mapping) else {"time_us": value, "wall_us": value}
            )
    merged["profiler"] = profiler
    merged["may_watch_operators"] = merged.get("explain", True)
    limits = (
        merged.get(name) for name in ("budget_peak_bytes", "budget_total_bytes", "budget_flops")
    )
    merged["needs_counts"] = any(limit is not None for limit in limits)
    merged["count_first_call"] = merged.get("budget_first_call_us") is None
    if merged.get("device") is not None:
        merged["device"] = str(merged["device"])  # it may be a torch.device
    for name, value in merged.items():
        if isinstance(value, Integral) and not isinstance(value, bool):
            merged[name] = plain_number(value)
    plan = Plan(**{name: value for name, value in merged.items() if name in _PLAN_FIELDS})
    if plan.max_steps is not None and plan.max_steps < plan.scheduled_steps:
        raise InvalidArgument(
            f"max_steps is {plan.max_steps}, but the profiler's schedule alone takes "
            f"{plan.scheduled_steps} steps; raise it, or lower warmup, active or repeat"
        )
    return Options(
        plan=plan,
        budgets={
            name: plain_number(value)
            for name, value in merged.items()
            if name.startswith("budget_") and value is not None
        },
        tolerances={name: None if v is None else float(v) for name, v in tolerances.items()},
        runs=int(merged["runs"]) if "runs" in merged else None,
        enabled=merged.get("enabled", True),
        items=merged.get("items") and plain_number(merged["items"]),
    )


def check_region(tolerance: Any, budget_us: Any) -> None:
    if not _is_fraction(tolerance):
        raise InvalidArgument(f"a region's tolerance is a fraction such as 0.1, not {tolerance!r}")
    check_arguments({"budget_us": budget_us})


def sweep_points(name: str | None, sizes: Any, growth_at_most: Any) -> list[SweepPoint]:
    """In the order of their sizes."""
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not all(map(is_positive, given)) or len(set(given)) < FEWEST_SIZES:
        raise InvalidArgument(
            f"over must hold {FEWEST_SIZES} or more different sizes above 0, as in "
            f"over=[64, 128, 256, 512], not {given!r}"
        )
    if not _is_tolerance(growth_at_most):
        raise InvalidArgument(
            "growth_at_most must be an exponent, such as 1 for linear, or a dict of those by "
            f"metric, not {growth_at_most!r}"
        )
    if not isinstance(growth_at_most, Mapping):
        growth_at_most = dict.fromkeys(SWEPT, growth_at_most)
    for metric in growth_at_most:
        check_name(metric, SWEPT, "growth metric")
    limits = {metric: float(most) for metric, most in growth_at_most.items() if most is not None}
    return [SweepPoint(name, plain_number(size), limits) for size in sorted(set(given))]


def plain_number(value: Any) -> float:
    """A built-in number, since numpy's do not survive the way to the controller."""
    return int(value) if value == int(value) else float(value)
