"""Traces that other people recorded on real devices, against independently computed figures."""

import json
import os
from pathlib import Path

import pytest

from pytest_opprof import cli


def listed(*definitions):
    folder = os.environ.get("OPPROF_TRACES")
    files = json.loads(Path(folder, "manifest.json").read_text())["files"] if folder else []
    return [
        pytest.param(file["path"], file["ground_truth"], id=file["path"])
        for file in files
        if file.get("definition") in definitions and file["ground_truth"]
    ]


def close(value):
    return pytest.approx(value, rel=1e-4, abs=5e-4)


@pytest.mark.parametrize(("path", "truth"), listed("kineto", "mtia", "ascend"))
def test_timelines(real_traces, summary, path, truth):
    found = summary(real_traces / path)
    assert (found["kernel_count"], len(found["steps"])) == (truth["kernel_count"], truth["steps"])
    if not truth["kernel_count"]:
        assert found["kernel_time_us"] == (0 if path.startswith("cpu") else None)
        assert found["busy_us"] is None
        return
    assert found["kernel_time_us"] == close(truth["kernel_sum_us"])
    assert found["busy_us"] == close(truth["device_busy_union_us"])
    assert found["idle_us"] == close(truth["device_idle_us"])
    kernels = [row for row in found["kernels"] if "collective" not in row]
    assert len(kernels) == truth["distinct_kernels"]
    assert kernels[0]["time_us"] == close(truth["top_kernel_sum_us"])
    collectives_us = sum(row["time_us"] for row in found["kernels"] if "collective" in row)
    assert collectives_us == close(truth.get("collectives", {}).get("sum_us", 0))
    for step in found["steps"]:
        expected = truth["per_step"][step["name"]]
        assert step["kernel_count"] == expected["kernel_count"]
        assert step["kernel_time_us"] == close(expected["kernel_sum_us"])


@pytest.mark.parametrize(("path", "truth"), listed("csv"))
def test_tables(real_traces, summary, path, truth):
    if "kernel_count" not in truth:
        assert cli.main(["summary", str(real_traces / path)]) == 2
        return
    found = summary(real_traces / path)
    assert (found["kernel_count"], len(found["steps"])) == (truth["kernel_count"], truth["steps"])
    assert found["kernel_time_us"] == close(truth["kernel_sum_us"])
    assert found["busy_us"] == close(truth["kernel_union_us"])


@pytest.mark.parametrize(("path", "truth"), listed(None))
def test_generic_traces(real_traces, summary, path, truth):
    assert summary(real_traces / path, ["*"])["kernel_count"] > 0


def test_overlap_agrees_with_huaweis_own_analysis(real_traces, summary):
    overlap = summary(real_traces / "ascend/level1_rank0_ascend_pt")["overlap"]
    assert overlap["communication_us"] == close(105991.878)
    assert overlap["exposed_communication_us"] == close(101963.203)


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        ("cuda/v100_ddp_ns_resolution.json.gz", []),
        ("rocm/mi300_torch_compile_triton.json.gz", []),
        ("cuda/h100_bert_small.json.gz", ["bubbles", "short_tasks"]),
    ],
)
def test_findings(real_traces, summary, path, kinds):
    assert [one["kind"] for one in summary(real_traces / path)["findings"]] == kinds


def test_a_slower_ascend_collective_is_named(real_traces, capsys):
    folders = [str(real_traces / f"ascend/level{level}_rank0_ascend_pt") for level in (0, 1)]
    cli.main(["diff", *folders, "--json"])
    (culprit,) = json.loads(capsys.readouterr().out)["results"][0]["culprits"]
    # Huawei's own totals of communication.
    expected_us = pytest.approx(105991.878 - 85516.889, abs=0.2)
    assert (culprit["op"], culprit["delta_us"]) == ("hcom_allReduce", expected_us)


@pytest.mark.parametrize(("path", "truth"), listed("kineto", "mtia", "ascend"))
@pytest.mark.slow
def test_no_trace_differs_from_itself(real_traces, capsys, path, truth):
    status = cli.main(["diff", *[str(real_traces / path)] * 2, "--json"])
    (result,) = json.loads(capsys.readouterr().out)["results"]
    if "no_kernels" in path:
        assert (status, result["verdict"]) == (2, "unmeasured")
    else:
        assert (status, result["change"], result["culprits"]) == (0, 0, [])
