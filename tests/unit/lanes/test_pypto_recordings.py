"""What PyPTO's simulator really wrote, for a healthy kernel and for the four classic faults."""

import shutil
from pathlib import Path

import pytest
from trace_samples import flow, swimlane, thread

from pytest_opprof.judge.trace_files import judge_traces
from pytest_opprof.lanes.totals import summarise
from pytest_opprof.report.summary import to_text
from pytest_opprof.traces.readers import read_trace

RECORDED = Path(__file__).parents[2] / "fixtures/pypto"
SOFTMAX = "div+exp+rowmax+rowsum+sub"
REMEDIES = ("larger tiles", "more tiles", "whole reduced axis", "stitch_function_max_num")


@pytest.mark.parametrize(
    ("name", "time_us", "percent"),  # as PyPTO printed them
    [
        ("healthy", "3.90", "8.66"),
        ("small_tiles", "53.51", "7.43"),
        ("large_tiles", "4.84", "2.91"),
        ("split_reduction", "8.72", "24.17"),
        ("stitch_1", "101.09", "0.57"),
        ("stitch_128", "2.08", "27.83"),
    ],
)
def test_the_figures_are_pyptos_own_and_working_cores_lead(summary, name, time_us, percent):
    found = summary(RECORDED / name)
    # PyPTO rounds to 0.01 us, and the reader rounds a start and a duration to 0.001 us.
    assert found["end_to_end_us"] == pytest.approx(float(time_us), abs=0.006)
    text = to_text(summarise(read_trace(RECORDED / name)))
    assert f"end to end {found['end_to_end_us']:.2f} us, utilisation {percent}%" in text
    idle = [not lane["tasks"] for lane in found["lanes"]]
    assert idle == sorted(idle)


@pytest.mark.parametrize(
    ("good", "bad", "remedy"),
    [
        ("healthy", "small_tiles", "larger tiles"),
        ("healthy", "large_tiles", "more tiles"),
        ("healthy", "split_reduction", "whole reduced axis"),
        ("stitch_128", "stitch_1", "stitch_function_max_num"),
    ],
)
def test_each_fault_fails_with_its_own_remedy_and_no_other(good, bad, remedy):
    result = judge_traces(bad, read_trace(RECORDED / bad), read_trace(RECORDED / good))
    assert result.verdict == "regressed"
    assert [words for words in REMEDIES if words in " ".join(result.notes)] == [remedy]


def test_the_best_tiles_get_no_advice(summary):
    assert summary(RECORDED / "healthy")["findings"] == []


@pytest.mark.parametrize("name", ["healthy", "small_tiles", "large_tiles", "split_reduction"])
def test_a_tasks_name_does_not_depend_on_its_tiles(summary, name):
    assert [kernel["name"] for kernel in summary(RECORDED / name)["kernels"]] == [SOFTMAX]


def test_a_damaged_program_costs_only_the_names(summary, tmp_path):
    folder = shutil.copytree(RECORDED / "healthy", tmp_path / "run")
    (folder / "program.json").write_text('{"functions": [')
    found = summary(folder)
    assert found["kernels"][0]["name"].startswith("leaf ")
    assert "program.json is damaged" in found["notes"][0]


def test_a_dependency_through_a_hub_is_no_launch_gap(summary):
    content = swimlane([(1, 0, 10, "a"), (1, 45, 10, "b")], cores=1)
    arrow = flow("machine-view-last-dep", 1, (1, 1160, 10**12 + 40), (1, 1002, 10**12 + 45))
    content["traceEvents"] += [thread(1, 1160, "HUB_80"), *arrow]
    causes_us = summary(content)["lanes"][0]["bubble_us"]
    assert (causes_us["other_lane"], causes_us["launch_gap"]) == (30, 5)
