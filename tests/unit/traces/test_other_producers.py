"""XProf's devices, expert-parallel kernels, and files that went through a data frame."""

import json

import pytest
from trace_samples import ascend, kineto, launched, process, rank_trace, save, swimlane, thread, x

from pytest_opprof.traces.readers import BadTrace, read_trace


def as_floats(value):
    if isinstance(value, dict):
        return {key: as_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_floats, value))
    return f"<{value}.0>" if type(value) is int else value


def with_memory_and_sequence():
    block = {"Bytes": 512, "Addr": 140_000_000_000_000, "Device Type": 1}
    rows = [
        {"ph": "i", "name": "[memory]", "pid": 100, "tid": 100, "ts": 12, "args": block},
        x("aten::add", "cpu_op", 70, 5, **{"Sequence number": 12}),
    ]
    return kineto()["traceEvents"] + rows


def with_a_numbered_group():
    content = rank_trace(0, [0, 0])
    content["traceEvents"][-1]["args"] |= {"Process Group Name": 0, "Process Group Ranks": [0, 1]}
    return content


@pytest.mark.parametrize(
    "content",
    [
        with_memory_and_sequence(),
        with_a_numbered_group(),
        ascend(),  # its flows' ids have more digits than a float holds
        swimlane([(1, 0, 10, "a"), (2, 15, 10, "b")], dependencies=[(0, 1)]),
    ],
    ids=["kineto", "nccl", "ascend", "pypto"],
)
def test_whole_numbers_written_as_floats_give_the_same_trace(tmp_path, content):
    text = json.dumps(as_floats(content)).replace('"<', "").replace('>"', "")
    expected = read_trace(save(tmp_path / "whole.json", content))
    assert repr(read_trace(save(tmp_path / "floats.json", text))) == repr(expected)


@pytest.mark.parametrize(("written", "kernels"), [("7.0", 1), (7e0, 1), (7.5, 0), (1e300, 0)])
def test_only_a_whole_number_links_a_kernel(summary, written, kernels):
    launch, kernel = launched("gemm", 5, 20, 10, 7)
    kernel["args"]["correlation"] = written
    found = summary([x("ProfilerStep#1", "user_annotation", 0, 100), launch, kernel])
    assert found["steps"][0]["kernel_count"] == kernels


def test_a_float_in_a_string_names_the_same_lane_and_shape(summary):
    shapes = {"Input Dims": "64.0,32.0;32.0,16.0", "Input type": "float;float"}
    found = summary(
        [
            x("aten::mm", "cpu_op", 0, 10, **shapes),
            x("gemm", "kernel", 0, 10, pid=0, tid=7),
            x("gemm", "kernel", 10, 10, pid="0.0", tid="7.0"),
        ]
    )
    assert (len(found["lanes"]), found["flops"]) == (1, 2 * 64 * 32 * 16)


def plane(pid, name, lines):
    """Each line has its events as (name, start, duration)."""
    rows = [process(pid, name)]
    for tid, (line, events) in enumerate(lines.items(), 1):
        rows += [thread(pid, tid, line)]
        rows += [x(event, None, ts, dur, pid=pid, tid=tid) for event, ts, dur in events]
    return rows


GPU = {
    "Stream #7(Compute,Memset)": [("fusion", 10, 30), ("Memset 0", 40, 2), ("conv", 50, 40)],
    "Stream #8(MemcpyH2D)": [("MemcpyH2D", 0, 5)],
    "XLA Modules": [("jit_step", 10, 80)],
    "XLA Ops": [("fusion.1", 10, 30)],
    "Framework Name Scope": [("layer", 10, 80)],
}
HOST = plane(701, "/host:CPU", {"python": [("step", 0, 500)], "Stream #7": [("wait", 0, 500)]})


@pytest.mark.parametrize("name", ["/device:GPU:0", "box /device:GPU:3 (pid 1)"])
def test_xprof_counts_a_gpus_streams_and_not_the_lines_derived_from_them(summary, name):
    found = summary([*plane(1, name, GPU), *HOST, {}])
    assert (found["device"], found["kernel_count"], found["kernel_time_us"]) == ("cuda", 2, 70)
    assert (found["overlap"]["copy_us"], found["busy_us"], found["notes"]) == (7, 77, [])


def test_xprof_counts_a_tpus_innermost_operations(summary):
    ops = [("while.1", 0, 100), ("fusion.2", 0, 30), ("all-reduce.3", 40, 50), ("dot", 100, 5)]
    lines = {"XLA Ops": ops, "XLA Modules": [("jit", 0, 105)], "Async XLA Ops": [("dma", 0, 99)]}
    found = summary(plane(3, "/device:TPU:0", lines))
    assert (found["device"], found["kernel_count"], found["kernel_time_us"]) == ("tpu", 3, 85)
    assert found["overlap"]["communication_us"] == 50


def test_xprofs_steps_hold_the_work_of_every_device(summary):
    lines = GPU | {"Steps": [("0", 0, 50), ("1", 50, 45)]}
    found = summary([*plane(1, "/device:GPU:0", lines), *plane(2, "/device:GPU:1", lines)])
    assert [step["kernel_time_us"] for step in found["steps"]] == [60, 80]


def test_chosen_lanes_overrule_xprofs_and_a_cut_file_is_refused(summary):
    rows = plane(1, "/device:GPU:0", GPU)
    assert summary(rows, ["XLA Modules"])["kernel_time_us"] == 80
    with pytest.raises(BadTrace, match="truncated"):
        summary(json.dumps(rows)[:-1])


EXCHANGES = [
    "void dpsk::ep::internode::dispatch<false>()",
    "void dpsk::ep::internode::combine_ll<7168>(void*)",
    "void dpsk::ep::internode::cached_notify<false>(int)",
    "void deep_ep::intranode::notify_dispatch<(int)4>(const int *)",
    "void primus_turbo::deep_ep::intranode::barrier<8>(int**)",
    "void deep_ep::internode_ll::dispatch<true>(void*)",
    "void (anonymous namespace)::dispatchKernel<10u>(int*)",
    "void mori::moe::EpCombineIntraNodeKernel<float>(Args)",
    "EpDispatchInterNodeV1Kernel_bf16",
    "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int)",
    "aclnnMoeDistributeCombineV2_MoeDistributeCombineV2",
    "allToAllV(void*)",
]
LOOKALIKES = [
    "void dpsk::ep::cuda::get_dispatch_layout<256>(long const*)",
    "void cdpsk::ep::CUB_200::DeviceScanKernel<DispatchScan>(int)",
    "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)",
    "void gemm<deep_ep::intranode::dispatch>(mori::EpDispatchArgs)",
    "triton_poi_fused_all_to_all_single_0",
    "GroupedMatMulAlltoAllv",
    "StepDispatchKernel",
    "fused_moe_kernel",
]


@pytest.mark.parametrize("name", EXCHANGES + LOOKALIKES)
def test_the_exchange_of_tokens_between_experts_is_communication(summary, name):
    overlap = summary(launched(name, 0, 10, 200, 1))["overlap"]
    expected_us = (0, 200) if name in EXCHANGES else (200, 0)
    assert (overlap["compute_us"], overlap["communication_us"]) == expected_us
