"""The most that a device can compute and move, and the published figures for common ones."""

from __future__ import annotations

import re

from pytest_opprof.model.headroom import Peaks

DTYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8")
# By the name that the driver reports: TB/s, then TFLOP/s of dense matrix products for each of
# DTYPES, or 0 where the device has no such unit. docs/headroom.md gives the sources.
_PUBLISHED = {
    r"V100-SXM2": (0.9, 7.8, 15.7, 0, 125, 0, 0),
    r"A100-SXM4-40GB": (1.555, 19.5, 19.5, 156, 312, 312, 0),
    r"A100-SXM4-80GB": (2.039, 19.5, 19.5, 156, 312, 312, 0),
    r"H100 80GB HBM3$": (3.35, 66.9, 66.9, 494.7, 989.4, 989.4, 1978.9),
    r"\bH200$": (4.8, 66.9, 66.9, 494.7, 989.4, 989.4, 1978.9),
    r"\bB200$": (7.7, 37, 75, 1100, 2250, 2250, 4500),
    r"\bMI300X\b": (5.3, 163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9),
}


def published_peaks(device_model: str) -> Peaks | None:
    for pattern, (tb_per_s, *tflops) in _PUBLISHED.items():
        # A MIG instance has only a part of the card.
        if re.search(pattern, device_model) and "MIG" not in device_model:
            rates = {dtype: 1e12 * one for dtype, one in zip(DTYPES, tflops, strict=True) if one}
            return Peaks(f"published for {device_model}", rates, {0: round(1e12 * tb_per_s)})
    return None
