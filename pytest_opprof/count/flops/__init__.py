"""FLOPs from our own formulas over recorded shapes. docs/flops.md states the conventions."""

from pytest_opprof.count.flops.registry import FormulaError, register_flops
from pytest_opprof.count.flops.tally import Flops, count_flops

__all__ = ["Flops", "FormulaError", "count_flops", "register_flops"]
