"""FLOPs from our own formulas over recorded shapes. docs/flops.md states the conventions."""

from pytest_opprof.analysis.work.flops.count import Flops, count_flops
from pytest_opprof.analysis.work.flops.registry import FormulaError, register_flops

__all__ = ["Flops", "FormulaError", "count_flops", "register_flops"]
