"""Merges configuration, markers and overrides into one measurement's options."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pytest

from pytest_opprof.record.plan import Plan
from pytest_opprof.runner.config.arguments import InvalidArgument, check_arguments
from pytest_opprof.runner.failing import fail

_PLAN_FIELDS = {field.name for field in dataclasses.fields(Plan)}


@dataclass(frozen=True)
class Options:
    plan: Plan
    budgets: dict[str, float]
    tolerances: dict[str, float | None]
    runs: int | None
    enabled: bool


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
    limits = (merged.get(name) for name in ("budget_peak_bytes", "budget_flops"))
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
    )


def plain_number(value: Any) -> float:
    """A built-in number, since numpy's do not survive the way to the controller."""
    return int(value) if value == int(value) else float(value)
