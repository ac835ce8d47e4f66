"""Hand-built results and traces for the tests of the report and of the Chrome trace."""

import random

from pytest_opprof.causes.culprits import find_culprits
from pytest_opprof.judge.result import Result
from pytest_opprof.model.work import Count, Row, Work
from pytest_opprof.traces.events import Allocation, Event, Inputs, Kind, Lane, Trace

AWKWARD = """</script><img src=x onerror="alert('x')"> & 注意力 {{ 1 }}"""
# Far from zero, as a real clock is, and beyond what a float holds exactly.
EPOCH_NS = 1_750_000_000_123_456_789
STEP_US = 1200


def event(name, kind, lane, start_us, dur_us, **fields):
    return Event(
        name, kind, lane, EPOCH_NS + round(start_us * 1000), round(dur_us * 1000), **fields
    )


def device_trace(steps=2, stretch=1.0):
    """Per step: a copy on stream 20, and two kernels on stream 7 with 200 us idle between."""
    trace = Trace(
        lanes=[
            Lane("host", "thread 1"),
            Lane("device 0", "stream 7", on_device=True),
            Lane("device 0", "stream 20", on_device=True),
        ],
        device="cuda",
        device_model="Example GPU",
        steps_apart=True,
    )
    matrices = Inputs([[64, 32], [32, 16]], ["float", "float"], [None, None])
    for step in range(steps):
        copy, gemm, relu = (10 * step + n for n in (1, 2, 3))
        for name, kind, lane, start_us, dur_us, fields in [
            (f"ProfilerStep#{step}", Kind.STEP, 0, 0, 1000, {}),
            ("aten::copy_", Kind.OP, 0, 20, 100, {}),
            ("cudaMemcpyAsync", Kind.LAUNCH, 0, 40, 50, {"correlation": copy}),
            ("Memcpy HtoD (Pinned -> Device)", Kind.COPY, 2, 100, 250, {"correlation": copy}),
            ("forward", Kind.REGION, 0, 140, 640, {}),
            ("aten::mm", Kind.OP, 0, 150, 150, {"inputs": matrices, "sequence": step}),
            ("cudaLaunchKernel", Kind.LAUNCH, 0, 200, 60, {"correlation": gemm}),
            ("gemm_kernel", Kind.KERNEL, 1, 280, 220, {"correlation": gemm}),
            ("aten::relu", Kind.OP, 0, 600, 120, {}),
            ("cudaLaunchKernel", Kind.LAUNCH, 0, 630, 50, {"correlation": relu}),
            ("relu_kernel", Kind.KERNEL, 1, 700, 150, {"correlation": relu}),
        ]:
            at_us = (STEP_US * step + start_us) * stretch
            trace.events.append(event(name, kind, lane, at_us, dur_us * stretch, **fields))
        for at_us, size_bytes in [(160, 4000), (610, 2000), (740, -4000), (900, -2000)]:
            at_ns = EPOCH_NS + round((STEP_US * step + at_us) * stretch * 1000)
            trace.allocations.append(Allocation(at_ns, size_bytes, 0, on_device=True))
    return trace


def regression(test="tests/test_model.py::test_block", **fields):
    noise = random.Random(0)
    linear = Row("aten::linear", 2, 800.0, flops=33_554_432, allocated_bytes=2_097_152)
    contiguous = Row(
        "aten::contiguous",
        2,
        270.0,
        allocated_bytes=2_097_152,
        shape="[4, 128, 512]",
        dtype="float32",
        module="blocks.*.attn",
        source="model.py:41",
        code="x = x.transpose(1, 2).contiguous()",
    )
    flops = Count(33_554_432, 33_554_432, 33_554_432)
    old = Work(
        {"flops": flops, "allocated_bytes": Count(2_097_152, 2_097_152, 2_097_152)},
        ops=[linear, Row("aten::dropout", 1, 12.0)],
    )
    new = Work(
        {
            "flops": flops,
            "allocated_bytes": Count(4_194_304, 4_194_304, 4_194_304),
            "syncs": Count(0, 0, 1),
        },
        ops=[linear, contiguous],
        kernels=[Row("gemm_kernel", 1, 220.0)],
        regions=[Row("forward", 1, 640.0)],
        uncounted=["aten::erfinv"],
    )
    defaults = {
        "conditions": "cpu, 1 thread",
        "verdict": "regressed",
        "fails": True,
        "metric": "time_us",
        "reason": "1.31 ms, was 1.02 ms: +28% (+24% to +33%), confirmed in 3 processes",
        "notes": ["allocated 2.1 MB -> 4.19 MB; FLOPs unchanged"],
        "processes": 3,
        "budgets": {"budget_us": 1500},
        "tolerance": 0.1,
        "time_us": 1310.0,
        "wall_us": 1310.0,
        "baseline_us": 1021.0,
        "change": 0.28,
        "change_interval": (0.24, 0.33),
        "samples_us": [[noise.gauss(1310, 25) for _ in range(60)] for _ in range(3)],
        "baseline_samples_us": [[noise.gauss(1021, 20) for _ in range(60)] for _ in range(5)],
        "work": new,
        "baseline_work": old,
        "culprits": find_culprits(old.ops, new.ops, slower=True),
    }
    return Result(test=test, **defaults | fields)


def mixed_results():
    """Not in the report's order. Two files hold a test_block."""
    return [
        regression(
            "tests/test_small.py::test_block",
            verdict="unchanged",
            fails=False,
            reason="90 us",
            time_us=90.0,
            change=0.01,
            change_interval=(-0.02, 0.04),
        ),
        Result(test="tests/test_new.py::test_fresh", verdict="new", reason="no baseline"),
        regression(),
        regression(
            "tests/test_model.py::test_decode",
            verdict="improved",
            fails=False,
            reason="20 ms",
            time_us=20_000.0,
            change=-0.2,
            change_interval=(-0.25, -0.15),
        ),
    ]
