"""Every figure that can be gated. A new count is a row here and a function that counts it."""

from __future__ import annotations

from dataclasses import dataclass

# Allocators round blocks and keep small scratch buffers, so less than 64 KiB is not growth.
_NOISE_BYTES = (64 << 10) - 1


#: With a region's name after it, this names that region's time, its tolerance and its budget.
REGION = "region:"
STREAM_TIMES = ("first_item_us", "item_us")


@dataclass(frozen=True)
class Metric:
    name: str  # with its unit, which decides how a value is shown
    words: str  # in a sentence
    rank: int  # when several regressed, the lowest says the most about the cause
    budget: str | None = None  # the marker's argument
    tolerance: float | None = None  # it fails when it grows by more than this fraction...
    least_growth: int = 0  # ...and by more than this amount
    traded_for_time: bool = False  # growth is a fair price for a faster step, by default
    row_field: str | None = None  # the field of an operator's row that adds up to it

    @property
    def is_time(self) -> bool:
        return self.name.endswith("_us") or self.name.startswith(REGION)


_TABLE = (
    Metric("time_us", "time", 9, "budget_us", 0.10),
    Metric("wall_us", "wall time", 10, "budget_wall_us", 0.10),
    Metric("mean_us", "mean time", 11, None, 0.10),
    Metric("first_call_us", "first call", 12, "budget_first_call_us"),
    Metric("first_item_us", "first item", 9, "budget_first_item_us", 0.10),
    Metric("item_us", "each further item", 9, "budget_item_us", 0.10),
    # Compilations cannot take turns as steps do, so each meets the machine in another state.
    Metric("compile_us", "compile time", 13, "budget_compile_us", 0.25),
    Metric("flops", "FLOPs", 3, "budget_flops", 0.02, 0, True, "flops"),
    Metric("allocated_bytes", "allocated", 6, None, 0.10, _NOISE_BYTES, True, "allocated_bytes"),
    Metric(
        "peak_bytes", "peak memory", 7, "budget_peak_bytes", 0.10, _NOISE_BYTES, False, "peak_bytes"
    ),
    Metric(
        "total_bytes",
        "total memory",
        7,
        "budget_total_bytes",
        0.10,
        _NOISE_BYTES,
        False,
        "peak_bytes",
    ),
    Metric("retained_bytes", "retained per step", 5, None, 0.0, _NOISE_BYTES, False, "kept_bytes"),
    Metric("host_retained_bytes", "Python heap retained per step", 5, None, 0.10, _NOISE_BYTES),
    Metric("kernel_count", "kernels", 8, "budget_kernels", None, row_field="calls"),
    Metric("python_calls", "Python calls", 8, row_field="python_calls"),
    Metric("collectives", "collectives", 2, "budget_collectives", 0.0, row_field="calls"),
    Metric("collective_bytes", "bytes in collectives", 3, None, 0.02, row_field="message_bytes"),
    Metric("syncs", "syncs", 4, "budget_syncs", 0.0, row_field="syncs"),
    Metric("graph_breaks", "graph breaks", 2, "budget_graph_breaks", 0.0),
    Metric("recompiles", "recompiles", 1, None, 0.0),
    Metric("graphs", "graphs", 8),
    # Writing an operator out, as in a hand-made layer norm, adds up to eight nodes.
    Metric("graph_nodes", "graph nodes", 4, None, 0.5, 8),
    Metric("guards", "guards", 8),
    Metric("compiled_kernels", "compiled kernels", 4, None, 0.0, 0, True),
)


class _WithRegions(dict[str, Metric]):
    def __missing__(self, name: str) -> Metric:
        if not name.startswith(REGION):
            raise KeyError(name)
        return Metric(name, f"region {name.removeprefix(REGION)}", 9, name)


METRICS = _WithRegions({metric.name: metric for metric in _TABLE})
COUNTS = tuple(metric.name for metric in _TABLE if not metric.is_time)
BUDGETS = _WithRegions({metric.budget: metric for metric in _TABLE if metric.budget})
STEP_TIMES = ("time_us", "wall_us", "mean_us")


def is_part(metric: str) -> bool:
    """Whether it is the time of a part of each step."""
    return metric.startswith(REGION) or metric in STREAM_TIMES


def limits_time(budget: str) -> bool:
    return budget == "at_least" or BUDGETS[budget].is_time


def row_field(metric: str | None) -> str | None:
    return METRICS[metric].row_field if metric and metric in METRICS else None
