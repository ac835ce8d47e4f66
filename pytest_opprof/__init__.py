"""Performance regression tests for PyTorch. These names are the whole public interface."""

from pytest_opprof.analysis.flops import register_flops
from pytest_opprof.runner.fixture import Opprof
from pytest_opprof.runner.measurement import Measurement

__all__ = ["Measurement", "Opprof", "register_flops"]
