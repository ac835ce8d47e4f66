"""One tiny file for each producer and each of its quirks."""

import gzip

import pytest
from trace_samples import (
    KERNEL_TABLE,
    ascend,
    flow,
    kineto,
    launched,
    process,
    save,
    swimlane,
    thread,
    x,
)

from pytest_opprof.traces.chrome import to_chrome
from pytest_opprof.traces.readers import BadTrace, read_trace


def totals(found):
    return found["kernel_count"], found["kernel_time_us"], found["busy_us"]


def steps(found):
    return [(one["name"], one["kernel_count"], one["kernel_time_us"]) for one in found["steps"]]


def test_kernels_go_to_the_step_that_launched_them(summary):
    found = summary(kineto(steps=2))
    assert (*totals(found), found["idle_us"]) == (4, 800, 800, 3)
    assert steps(found) == [("ProfilerStep#0", 2, 400), ("ProfilerStep#1", 2, 400)]
    assert found["kernels"][0] == {"name": "gemm", "calls": 2, "time_us": 600}
    assert (found["device"], found["device_model"]) == ("cuda", "Example GPU")
    assert found["flops"] == 2 * (2 * 64 * 32 * 16)


def test_other_rows_on_the_device_are_not_work_and_overlap_counts_once(summary):
    found = summary(
        [
            *launched("a", 0, 10, 10, 1),
            *launched("b", 3, 15, 10, 2),
            *launched("Memcpy HtoD", 6, 30, 5, 3, cat="gpu_memcpy"),
            x("Stream Sync", "cuda_sync", 0, 500, pid=0, tid=7),
            x("model.py(1): f", "python_function", 0, 500, pid=0, tid=0),
        ]
    )
    assert totals(found) == (2, 20, 20)


def test_the_layout_of_2021(summary):
    found = summary(
        [
            x("ProfilerStep#2", "Operator", 0, 50, tid="100"),
            x("cudaLaunchKernel", "Runtime", 5, 2, tid="100", correlation=1),
            x("add", "Kernel", 60, 0, pid=0, tid="stream 7", correlation=1),
            x("left over", "Kernel", 1, 4, pid=0, tid="stream 7", correlation=9),
            x("Memset", "Memset", 70, 1, pid=0, tid="stream 7"),
        ]
    )
    assert (totals(found), steps(found)) == ((2, 4, 5), [("ProfilerStep#2", 1, 0)])
    assert "1 kernels were not launched in any step" in found["notes"][0]


def test_graphs_triton_and_the_backward_thread(summary):
    found = summary(
        [
            x("ProfilerStep#1", "user_annotation", 0, 50),
            x("hipGraphLaunch", "cuda_runtime", 5, 2, correlation=1),
            *(x("node", "kernel", 60 + n, 1, pid=2, tid=0, correlation=1) for n in range(3)),
            x("cuLaunchKernel", "cuda_driver", 20, 2, tid=101, correlation=2),
            x("triton_poi_0", "kernel", 70, 2, pid=2, tid=0, correlation=2),
        ]
    )
    assert (steps(found), found["notes"]) == ([("ProfilerStep#1", 4, 5)], [])


@pytest.mark.parametrize(
    ("device", "launch", "kernel"),
    [
        ("xpu", "xpu_runtime", "kernel"),
        ("mtia", "mtia_runtime", "mtia_ccp_events"),
        ("hpu", "privateuse1_runtime", "hpu_op"),
    ],
)
def test_other_kineto_devices(summary, device, launch, kernel):
    rows = [
        x("ProfilerStep#1", "user_annotation", 0, 50),
        x("urEnqueueKernelLaunch", launch, 5, 2, correlation=1),
        x("gemm", kernel, 60, 7, pid=0, tid=0, correlation=1),
    ]
    if device == "mtia":
        rows += [x(name, kernel, 70, 3, pid=0, tid=1) for name in ("event_wait", "dma_request")]
    found = summary(rows)
    assert (found["device"], steps(found)) == (device, [("ProfilerStep#1", 1, 7)])
    assert found["busy_us"] == (10 if device == "mtia" else 7)


def test_launches_without_kernels_are_not_zero_time(summary):
    found = summary([x("cudaLaunchKernel", "cuda_runtime", 5, 2, correlation=1)])
    assert totals(found) == (0, None, None)
    assert "unknown, not zero" in found["notes"][0]


def test_an_ascend_timeline_keeps_its_nanoseconds(summary):
    found = summary(ascend())
    assert totals(found) == (2, 10.224, 15.224)
    assert steps(found) == [("ProfilerStep#5", 2, 10.224)]
    assert (found["device"], found["flops"]) == ("npu", 2 * 64 * 32 * 16)
    assert found["overlap"]["communication_us"] == 50
    assert [one["kind"] for one in found["findings"]] == ["communication"]  # and not idleness
    assert found["overlap"]["exposed_communication_us"] == pytest.approx(50 - 5.124 - 0.101)


def test_msprof_has_no_host_and_no_steps(summary):
    found = summary([row for row in ascend() if row["pid"] != 100])
    assert (totals(found), found["steps"]) == ((2, 10.224, 15.224), [])
    table = "Op Name,Task Type,Task Start Time(us),Task Duration(us)\nAdd,AI_CORE,17.5\t,2.5\n"
    assert totals(summary(table)) == (1, 2.5, 2.5)


def test_an_ascend_kernel_table(summary):
    found = summary(KERNEL_TABLE)
    assert totals(found) == (2, 10.224, 10.224)
    assert steps(found) == [("ProfilerStep#5", 1, 10.123), ("ProfilerStep#6", 1, 0.101)]


def test_an_output_folder_gives_its_timeline_and_two_are_refused(summary, tmp_path):
    def record(name):
        output = tmp_path / "result" / name / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        save(output / "kernel_details.csv", KERNEL_TABLE)
        return save(output / "trace_view.json", ascend())

    record("first_ascend_pt")
    assert summary(tmp_path / "result")["busy_us"] == 15.224
    record("second_ascend_pt")
    with pytest.raises(BadTrace, match="holds 2 traces"):
        summary(tmp_path / "result")


def test_pypto_counts_real_cores_only_and_merges_a_cores_two_threads(summary):
    content = swimlane([(1, 0, 10, "add"), (2, 5, 15, "add"), (2, 30, 10, "mul")], cores=3)
    content["traceEvents"] += [
        thread(1, 1003, "AIV_1"),
        x(
            "0-0-7-0-0()",
            "event",
            10**12 + 8,
            4,
            pid=1,
            tid=1003,
            color="",
            **{"event-hint": "leafHash:77"},
        ),
    ]
    found = summary(content)
    assert totals(found) == (4, 39, 30)
    assert [one["name"] for one in found["kernels"]] == ["add", "mul", "leaf 77"]
    assert [(lane["name"], lane["utilisation"]) for lane in found["lanes"]] == [
        ("AIV_1", 0.3),
        ("AIV_2", 0.625),
        ("AIV_3", 0),
    ]


def test_the_simpler_runtime_counts_worker_cores_without_their_set_up(summary):
    def task(name, ts, pid=4, tid=10000):
        return x(name, "event", ts, 10, pid=pid, tid=tid, **{"kernel-duration-us": 8})

    found = summary(
        [
            *(process(4, "Worker View"), thread(4, 10000, "AIC_0"), thread(4, 19000, "AICPU_0")),
            *(process(3, "Scheduler View"), thread(3, 10000, "AIC_0")),
            *(task("qk(r2t18)", 0), task("qk(r2t19)", 20), task("qk(r2t18)", 0, pid=3)),
            task("orchestrate", 0, tid=19000),
            *flow("flow", 1, (4, 10000, 9.99), (4, 10000, 20)),
        ]
    )
    assert found["kernels"] == [{"name": "qk", "calls": 2, "time_us": 16}]
    assert found["lanes"][0]["bubble_us"]["launch_gap"] == 12


def edge(ph, ts, name=None):
    return {"ph": ph, "ts": ts, "pid": 1, "tid": 2} | ({"name": name} if name else {})


def test_a_generic_trace_needs_its_lanes_chosen(summary):
    rows = [edge("E", 9), edge("B", 0, "outer"), edge("B", 1, "inner"), edge("E", 4), edge("?", 2)]
    assert summary(rows)["kernel_count"] == 0
    assert "--lanes" in summary(rows)["notes"][0]
    assert summary(rows, ["thread *"])["kernels"] == [{"name": "outer", "calls": 1, "time_us": 9}]
    with pytest.raises(BadTrace, match=r"no lane matches 'gpu'; it has 'process 1/thread 2'"):
        summary(rows, ["gpu"])


def test_unmatched_begins_and_ends_are_said(summary):
    found = summary(
        [edge("B", 0, "a"), edge("E", 2, "b"), edge("E", 5, "a"), edge("B", 6, "c")], ["*"]
    )
    assert found["kernels"][0] == {"name": "a", "calls": 1, "time_us": 5}
    assert [note.split()[:3] for note in found["notes"]] == [
        ["1", "unmatched", "end"],
        ["1", "unmatched", "begin"],
    ]


@pytest.mark.parametrize("content", [kineto(), ascend(), KERNEL_TABLE])
def test_our_own_export_reads_back_the_same(summary, tmp_path, content):
    exported = gzip.compress(to_chrome(read_trace(save(tmp_path / "original", content))))
    first, second = summary(content), summary(exported)
    for key in ("device", "kernels", "steps", "busy_us", "idle_us", "flops", "overlap"):
        assert first[key] == second[key]
