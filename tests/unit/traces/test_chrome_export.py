"""The Chrome trace that other tools read."""

import json
import math

import msgspec
import pytest
from report_samples import AWKWARD, device_trace, event

from pytest_opprof.traces.chrome import to_chrome
from pytest_opprof.traces.events import Inputs, Kind, Lane, Trace


def rows(trace, **wanted):
    # msgspec is the stricter parser: it refuses NaN and lone surrogates.
    found = msgspec.json.decode(to_chrome(trace))["traceEvents"]
    return [row for row in found if wanted.items() <= row.items()]


def one_event(name="op", **fields):
    return Trace([Lane("host", "thread 1")], [event(name, Kind.OP, 0, 0, 1, **fields)])


def test_an_empty_trace_is_valid():
    assert rows(Trace()) == []


def test_the_header_has_what_other_tools_look_for_and_nothing_private():
    data = to_chrome(device_trace())
    header = json.loads(data)
    del header["traceEvents"]
    assert header == {
        "opprofDevice": "cuda",
        "schemaVersion": 1,
        "deviceProperties": [{"id": 0, "name": "Example GPU"}],
        "distributedInfo": {"rank": 0, "world_size": 1},
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": 0,
    }
    assert b'"rank": 0' in data  # HolisticTraceAnalysis needs the space


def test_kinds_get_the_categories_of_kineto():
    trace = device_trace(steps=1)
    trace.events += [
        event("Memset", Kind.FILL, 1, 900, 1),
        event("model.py(3): f", Kind.PYTHON, 0, 900, 1),
        event("mirrored", Kind.REGION, 1, 280, 600),
    ]
    assert {row["name"]: row["cat"] for row in rows(trace, ph="X")}.items() >= {
        "ProfilerStep#0": "user_annotation",
        "forward": "user_annotation",
        "mirrored": "gpu_user_annotation",
        "aten::mm": "cpu_op",
        "model.py(3): f": "python_function",
        "cudaLaunchKernel": "cuda_runtime",
        "gemm_kernel": "kernel",
        "Memcpy HtoD (Pinned -> Device)": "gpu_memcpy",
        "Memset": "gpu_memset",
    }.items()


def test_times_start_at_zero_and_keep_their_nanoseconds():
    trace = one_event()
    trace.events.append(event("later", Kind.OP, 0, 5.001, 0.002))
    assert [(row["ts"], row["dur"]) for row in rows(trace, ph="X")] == [(0, 1), (5.001, 0.002)]


def test_a_kernel_leads_to_its_launch_and_its_operator():
    trace = device_trace(steps=1)
    (kernel,) = rows(trace, name="gemm_kernel")
    (operator,) = rows(trace, name="aten::mm")
    (launch,) = rows(trace, name="cudaLaunchKernel", ts=200)
    external_id = operator["args"]["External id"]
    assert launch["args"] == {"correlation": 2, "External id": external_id}
    assert kernel["args"] == {**launch["args"], "device": 0, "stream": 7}
    arrow = [(row["ph"], row["pid"], row["tid"], row["ts"]) for row in rows(trace, id=2)]
    assert arrow == [("s", launch["pid"], launch["tid"], 200), ("f", 0, 7, 280)]


def test_a_kernel_without_a_launch_has_no_arrow():
    trace = device_trace(steps=1)
    trace.events = [found for found in trace.events if found.kind is not Kind.LAUNCH]
    assert rows(trace, cat="ac2g") == []


def test_inputs_are_spelt_as_torch_spells_them():
    inputs = Inputs(
        [[2, 3], [], [], []],
        ["float", "Scalar", "ScalarList", "Scalar"],
        [None, -math.inf, [1, 2], True],
    )
    (row,) = rows(one_event(inputs=inputs, sequence=0), ph="X")
    assert row["args"] == {
        "External id": 1,
        "Sequence number": 0,
        "Input Dims": inputs.shapes,
        "Input type": inputs.dtypes,
        "Concrete Inputs": ["", "-inf", "[1, 2]", "True"],
    }


def test_details_that_json_cannot_hold_become_text():
    (row,) = rows(one_event(args={"mask": [math.inf, {1: math.nan}], "raw": b"x"}), ph="X")
    assert row["args"]["mask"] == ["inf", {"1": "nan"}]
    assert row["args"]["raw"] == "b'x'"


@pytest.mark.parametrize("name", [AWKWARD, "back\\slash", "a\nb\tc\0d\x1b", "\u2028🙂", ""])
def test_any_name_survives(name):
    assert rows(one_event(name), ph="X")[0]["name"] == name


def test_a_lone_surrogate_is_spelt_out():
    assert rows(one_event("a\udc80b"), ph="X")[0]["name"] == "a\\udc80b"


def test_memory_events_carry_a_running_total():
    found = [row["args"] for row in rows(device_trace(steps=1), name="[memory]", ph="i")]
    assert [args["Bytes"] for args in found] == [4000, 2000, -4000, -2000]
    assert [args["Total Allocated"] for args in found] == [4000, 6000, 2000, 0]
    assert {args["Device Type"] for args in found} == {1}


def test_lanes_that_end_in_one_number_stay_apart():
    lanes = [Lane(chip, core, True) for chip in ("a 0", "b 0") for core in ("AIC_1", "AIV_1")]
    trace = Trace(lanes, [event("k", Kind.KERNEL, lane, 0, 1) for lane in range(4)])
    processes = {row["pid"]: row["args"]["name"] for row in rows(trace, name="process_name")}
    names = {
        (row["pid"], row["tid"]): row["args"]["name"] for row in rows(trace, name="thread_name")
    }
    found = [(processes[row["pid"]], names[row["pid"], row["tid"]]) for row in rows(trace, ph="X")]
    assert found == [(lane.process, lane.name) for lane in lanes]
