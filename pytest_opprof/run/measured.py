"""What one process has measured. Free of torch, which a process that only judges never needs."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from pytest_opprof.judge.evidence import Rules
from pytest_opprof.model.record import Record
from pytest_opprof.model.timing import Timing
from pytest_opprof.traces.sites import Definition


class Measured(Struct):
    record: Record  # with this process's one sample, if it was timed
    lock_name: str = "cpu"
    reference: Timing | None = None
    warm_steps: int | None = None
    rules: Rules = msgspec.field(default_factory=Rules)  # those that the test has set
    figures: dict[str, Any] = {}  # what the test may read
    trace: bytes = b""
    unmeasured_reason: str | None = None
    device_absent: bool = False
    too_few_steps: bool = False
    fell_to_cpu: bool = False  # it names no device, and used no accelerator
    input_error: str | None = None
    notes: list[str] = []
    from_file: bool = False
    files: list[str] = []  # whose code ran in a step
    definitions: list[Definition] = []
    lacks_kernel_lines: bool = False  # which a compilation that tracks them would give
    device_bytes: int = 0  # that another process would need on an accelerator, at the least
    first_call: tuple[float | None, list[str]] = (None, [])  # its time, and what it imported
    imported_compiler: bool = False
    compile_cache: str = ""  # the folder of Inductor's, if it generated kernels
