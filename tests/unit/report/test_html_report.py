"""What the HTML report holds, read without a browser."""

import base64
import gzip
import html
import json
import math
import os
import re
from itertools import accumulate

import pytest
from report_samples import AWKWARD, device_trace, event, mixed_results, regression

from pytest_opprof.judge.result import Result
from pytest_opprof.model.timing import CompileTime
from pytest_opprof.model.work import Row, Work
from pytest_opprof.report import timeline
from pytest_opprof.report.html import write_report
from pytest_opprof.report.message import anchor
from pytest_opprof.traces.events import Allocation, Kind, Lane, Trace

DASH = "\N{EN DASH}"
HOST = [Lane("host", "thread 1")]


@pytest.fixture
def render(tmp_path):
    def render(*results, trace=None, facts=None):
        path = tmp_path / "reports" / "opprof.html"
        write_report(path, results, lambda _: [("current", trace)] if trace else [], facts or {})
        return path.read_text(encoding="utf-8")

    return render


def text(page):
    page = re.sub(r"<(script|style|template)\b.*?</\1>", "", page, flags=re.DOTALL)
    page = re.sub(r"</?(span|b|code)\b[^>]*>", "", page)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def embedded(page):
    blobs = re.findall(r'<script type="application/gzip"[^>]*>([^<]*)', page)
    return [json.loads(gzip.decompress(base64.b64decode(blob))) for blob in blobs]


def slice_names(packed):
    rows = [packed["columns"]["forms"][form][0] for form in packed["columns"]["formOf"]]
    return [row["name"] for row in rows if row["ph"] == "X"]


def test_a_regression_is_explained(render):
    shown = text(render(regression(), facts={"torch": "2.13.0"}))
    for expected in [
        "torch 2.13.0",
        "1 measurement, 1 failing",
        "regressed: 1.31 ms, was 1.02 ms: +28%",
        "FLOPs unchanged",
        "in 3 processes fails",
        "25.6 GFLOP/s",
        "model.py:41 in blocks.*.attn x = x.transpose(1, 2).contiguous() 2 (+2) 270 us (+270 us)",
        "aten::dropout gone",
        "Allocated 2.1 MB 4.19 MB +2.1 MB",
        f"Syncs {DASH} 0 0 to 1 {DASH}",
        "aten::erfinv",
        "gemm_kernel",
        "forward",
        "baseline 5",
        "current 3",
        "The dashed line is the budget, 1.5 ms",
    ]:
        assert expected in shown


def test_the_worst_comes_first(render):
    found = re.findall(r'data-verdict="(\w+)"', render(*mixed_results()))
    assert found == ["regressed", "new", "improved", "unchanged"]


def test_a_missing_figure_is_a_dash(render):
    shown = text(render(Result(test="t.py::test_a", verdict="new", work=Work({}), stored=True)))
    assert f"Time {DASH} Measured on" in shown
    assert "Stored as the new baseline" in shown
    assert "None" not in shown


def test_collectives_and_compile_time_are_shown(render):
    def work(calls, dynamo_us):
        row = Row("all_reduce among 4 ranks", calls, message_bytes=4000 * calls)
        return Work({}, collectives=[row], compile_time=CompileTime(dynamo_us, 0, 0))

    shown = text(render(regression(work=work(2, 3000), baseline_work=work(1, 2000))))
    assert f"all_reduce among 4 ranks 2 (+1) {DASH} 8 kB (+4 kB)" in shown
    assert "Compile time 3 ms was 2 ms" in shown


def test_a_speedup_is_shown(render):
    result = Result(test="t", verdict="unchanged", speedup=1.4, speedup_interval=(1.3, 1.5))
    assert "1.40x speedup 1.30x to 1.50x" in text(render(result))


@pytest.mark.parametrize("samples_us", [[[0.0]], [[5.0] * 3, []], [[math.nan, 1.0, 1e9]]])
def test_degenerate_figures_still_plot(render, samples_us):
    fields = {"baseline_samples_us": [], "change_interval": (-1.0, math.inf)}
    shown = text(render(regression(samples_us=samples_us, **fields)))
    assert "current 1" in shown
    assert f"-100% to {DASH}" in shown


@pytest.mark.parametrize(
    ("verdicts", "noticed"),
    [([], True), (["new", "unmeasured", "inconclusive"], True), (["new", "unchanged"], False)],
)
def test_a_run_that_compared_nothing_says_so(render, verdicts, noticed):
    page = render(
        *(
            Result(test=v, verdict=v, baseline_work=Work({}) if v == "unchanged" else None)
            for v in verdicts
        )
    )
    assert ("Nothing could be compared" in page) == noticed


def test_a_long_table_is_folded_and_loses_no_row(render):
    work = Work({}, ops=[Row(f"op{n}_", 1, n) for n in range(60)])
    shown = text(render(Result(test="t", verdict="new", work=work)))
    assert shown.index("op59_") < shown.index("op10_") < shown.index("op0_")
    assert "Show all 60 rows" in shown


def test_text_stays_text(render):
    page = render(regression(AWKWARD, reason=AWKWARD, notes=["\udc80"]), facts={AWKWARD: AWKWARD})
    assert "<img" not in page
    assert f"regressed: {AWKWARD}" in text(page)


def test_the_home_folder_is_hidden_everywhere(render, monkeypatch, tmp_path):
    home = tmp_path / "alice"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    file = f"{home}/model.py"
    trace = Trace([Lane(file, file)], [event(file, Kind.OP, 0, 0, 1, args={"stack": [file]})])
    trace.notes = [file]
    work = Work({}, ops=[Row(file, 1, 1, source=file)], break_reasons=[file])
    result = regression(f"t.py::test_a[{file}]", name=file, reason=file, work=work)
    page = render(result, trace=trace, facts={"against": file})
    assert "alice" not in text(page) + str(embedded(page))
    assert "alice" not in anchor(result.test, result.name)
    assert slice_names(embedded(page)[0]) == ["~/model.py"]


@pytest.mark.parametrize("home", ["/", "/root"])
def test_paths_that_only_resemble_the_home_folder_are_kept(render, monkeypatch, home):
    monkeypatch.setenv("HOME", home)
    assert "/rootfs/a src/root/b / c" in render(regression(reason="/rootfs/a src/root/b / c"))


def test_anchors_are_readable_safe_and_distinct():
    assert re.fullmatch(r"test_block-[0-9a-f]{6}", anchor("tests/a.py::TestA::test_block", None))
    ids = ["a.py::test_a", "b.py::test_a", "a.py::test_a[x y]", "a.py::test_a[x-y]", AWKWARD]
    ids += ["a.py::测试", "a.py::\udc80", "a.py::test_" + "x" * 500]
    anchors = {anchor(test, name) for test in ids for name in (None, "decode")}
    assert len(anchors) == 2 * len(ids)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,60}", found) for found in anchors)


def test_the_same_results_give_the_same_file(render):
    assert render(regression(), trace=device_trace()) == render(regression(), trace=device_trace())


def test_the_file_has_ordinary_permissions(render, tmp_path):
    render()
    (tmp_path / "plain").touch()
    assert (tmp_path / "reports/opprof.html").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_write_keeps_the_old_report(tmp_path):
    def unreadable(result):
        raise OSError("disk gone")

    path = tmp_path / "opprof.html"
    path.write_text("old")
    with pytest.raises(OSError, match="disk gone"):
        write_report(path, [regression()], unreadable, {})
    assert os.listdir(tmp_path) == ["opprof.html"]
    assert path.read_text() == "old"


def test_depth_follows_nesting_and_an_overlap_gets_its_own_row(render):
    spans_us = [(0, 10), (1, 3), (2, 1), (4, 2), (5, 9), (20, 0)]
    trace = Trace(HOST, [event("op", Kind.OP, 0, *span) for span in reversed(spans_us)])
    (layout,) = embedded(render(regression(), trace=trace))
    assert layout["depths"] == [0, 1, 2, 1, 2, 0]


def test_idle_gaps_lie_within_steps_and_follow_the_union(render):
    trace = device_trace()
    trace.events.append(event("overlapping", Kind.KERNEL, 1, 300, 10))
    (layout,) = embedded(render(regression(), trace=trace))
    gaps_ns = [lane["gapsNs"] for lane in layout["lanes"]]
    causes_ns = [180_000, 0, 20_000, 0]
    assert gaps_ns == [[], [[500_000, *causes_ns], [1_700_000, *causes_ns]], []]


def test_merged_allocations_keep_the_peak_and_the_total(render, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 30)
    sizes = [1, -1] * 50 + [999, -999] + [1, -1] * 50 + [7]
    trace = Trace(HOST, allocations=[Allocation(at, size, 0) for at, size in enumerate(sizes)])
    page = render(regression(), trace=trace)
    held = list(accumulate(embedded(page)[0]["columns"]["deltas"][".Total Allocated"]))
    assert len(held) <= 30
    assert (max(held), held[-1]) == (999, 7)
    assert "203 memory events are merged" in text(page)


def test_a_long_trace_keeps_its_first_steps_with_their_late_kernels(render, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 30)
    trace = device_trace(steps=5)
    trace.events.append(event("late", Kind.KERNEL, 1, 9000, 1, correlation=2))
    page = render(regression(), trace=trace)
    names = slice_names(embedded(page)[0])
    assert (len(names), names.count("late")) == (23, 1)
    assert "Only the first 2 of 5 steps: 33 events are left out." in text(page)


def test_a_huge_step_keeps_its_longest_events_and_invents_no_idle_time(render, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 2)
    kernels = [("long", 0, 10), ("short", 10, 1), ("longer", 11, 20)]
    events = [event(name, Kind.KERNEL, 0, *span_us) for name, *span_us in kernels]
    page = render(regression(), trace=Trace([Lane("device 0", "stream 7", True)], events))
    assert slice_names(embedded(page)[0]) == ["long", "longer"]
    assert embedded(page)[0]["lanes"][0]["gapsNs"] == []
    assert "Only the longest 2 of 3 events." in text(page)


def test_the_worst_result_gets_the_room(render, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_TIMELINE_BYTES", 1)
    monkeypatch.setattr(timeline, "MAX_EVENTS_WHEN_FULL", 11)
    page = render(*mixed_results(), trace=device_trace())
    assert [len(slice_names(packed)) for packed in embedded(page)] == [22, 11, 11, 11]


def test_a_run_tells_the_report_of_failed_assertions(project):
    project.write("""
        def test_step(opprof):
            opprof(torch.ones(4).neg)
            assert False
    """)
    project.run("--opprof", "--opprof-work-only")
    shown = text((project.path / "reports/opprof.html").read_text(encoding="utf-8"))
    assert "1 measurement, 1 test failed by an assertion or error" in shown
