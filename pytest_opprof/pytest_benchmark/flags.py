"""pytest-benchmark's flags and marker: which are followed, which ignored, and which refused."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import pytest

from pytest_opprof.failing import fail

_SWITCHES = ("only", "skip", "disable", "enable")
# These say how long to time and how to print a table. We decide both ourselves.
_IGNORED_SWITCHES = ("disable-gc", "save-data", "verbose", "quiet")
_IGNORED_VALUES = (
    *("min-time", "max-time", "min-rounds", "precision", "confidence", "calibration-precision"),
    *("warmup", "warmup-iterations", "storage", "netrc", "sort", "group-by", "columns", "name"),
    "time-unit",
)
# Each with what to do instead.
_REFUSED = {
    "save": "store baselines with --opprof-update",
    "autosave": "store baselines with --opprof-update",
    "compare": "every run with --opprof compares",
    "compare-fail": "set opprof_tolerance in the configuration",
    "cprofile": "the report lists the Python functions",
    "histogram": "the report plots the samples",
    "timer": "wall time is measured, and on an accelerator its kernels' time as well",
}
_MARKER_ARGUMENTS = {
    "group",
    "disable_gc",
    *(flag.replace("-", "_") for flag in _IGNORED_VALUES),
}
_USUAL_TIMER = "time.perf_counter"  # pytest-benchmark's default, which is our clock too


def find_original(config: pytest.Config) -> ModuleType | None:
    """pytest-benchmark's own plugin, under whatever name it was loaded."""
    modules = (
        plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, ModuleType)
    )
    return next(
        (plugin for plugin in modules if plugin.__name__ == "pytest_benchmark.plugin"),
        None,
    )


def add_options(parser: pytest.Parser) -> None:
    """For where pytest-benchmark is not there to declare them."""
    group = parser.getgroup("benchmark", "pytest-benchmark's flags, for --opprof-benchmarks")
    group.addoption("--benchmark-json", metavar="PATH")
    for name in (*_SWITCHES, *_IGNORED_SWITCHES, "autosave"):
        group.addoption(f"--benchmark-{name}", action="store_true")
    for name in (*_IGNORED_VALUES, *(one for one in _REFUSED if one != "autosave")):
        group.addoption(f"--benchmark-{name}", nargs="?", const=True, metavar="VALUE")


def refuse_unsupported_flags(config: pytest.Config) -> None:
    for name, instead in _REFUSED.items():
        value = config.getoption(f"--benchmark-{name}", None)
        if value and str(value) != _USUAL_TIMER:
            raise pytest.UsageError(
                f"--opprof-benchmarks does not support --benchmark-{name}. Drop it: {instead}"
            )


def is_disabled(config: pytest.Config) -> bool:
    return bool(
        config.getoption("benchmark_disable", None)
        and not config.getoption("benchmark_enable", None)
    )


def marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """Fails the test if one of them cannot be followed."""
    marker = item.get_closest_marker("benchmark")
    if marker and marker.args:
        fail(f"{item.nodeid}: the benchmark marker takes keyword arguments only")
    arguments = dict(marker.kwargs) if marker else {}
    for name, value in arguments.items():
        usual = not value or getattr(value, "__name__", "") == _USUAL_TIMER.partition(".")[2]
        if name not in _MARKER_ARGUMENTS and not (name in _REFUSED and usual):
            fail(
                f"{item.nodeid}: --opprof-benchmarks does not support {name}= in the benchmark "
                f"marker. Remove it{f': {_REFUSED[name]}' if name in _REFUSED else ''}"
            )
    return arguments
