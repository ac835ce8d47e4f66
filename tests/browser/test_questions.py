"""The questions that a reader brings to the report: why, where, and what changed."""

import pytest
from msgspec.structs import replace
from report_samples import device_trace, event, mixed_results, regression
from trace_samples import job, kineto, launched, rank_trace, save, save_job, x
from viewer import Viewer

from pytest_opprof.cli import main
from pytest_opprof.judge.result import Result
from pytest_opprof.report.terminal import table
from pytest_opprof.traces.events import Kind, Lane, Trace


@pytest.fixture
def opprof(page, tmp_path):
    """Opens what the command writes for these traces. A tuple of them is a job's."""

    def opprof(command, *contents):
        paths = [
            (save_job if isinstance(content, tuple) else save)(tmp_path / f"trace{n}", content)
            for n, content in enumerate(contents)
        ]
        main([command, *map(str, paths), f"--html={tmp_path / 'opprof.html'}"])
        page.goto((tmp_path / "opprof.html").as_uri())
        return Viewer(page)

    return opprof


def words(locator):
    return " ".join(locator.inner_text().split())


def test_a_gap_says_what_it_waited_for_and_leads_there(page, opprof):
    rows = [
        *launched("first", 0, 10, 10, 1),
        x("load_batch", "user_annotation", 15, 90),
        *launched("reduce", 118, 123, 377, 2, stream=20),
        *launched("second", 120, 503, 10, 3),
    ]
    viewer = opprof("report", rows)
    page.mouse.click(*viewer.point("first"))
    viewer.press("ArrowDown")
    assert viewer.root.locator(".selection p").all_inner_texts() == [
        "For 102 us, the host had not yet launched second. It was in load_batch.",
        "For 378 us, second was waiting for reduce on device 0 · stream 20.",
        "For 3 us, second was ready, and being started.",
    ]
    page.get_by_role("button", name="Go to awaited task").click()
    assert viewer.selected == "reduce"
    page.mouse.click(*viewer.point("idle"))
    assert "For 100 us, the host had not yet launched reduce" in viewer.text(".selection")


def test_long_stalls_are_listed_and_linked_and_are_no_launch_cost(page, opprof):
    starts_us = {"a": 100, "b": 2200, "c": 9300, "d": 9403}
    rows = [
        row
        for number, (name, start_us) in enumerate(starts_us.items(), 1)
        for row in launched(name, 3 * number, start_us, 100, number)
    ]
    viewer = opprof("report", rows)
    finding = words(page.locator(".finding"))
    assert "9 ms of that in 2 gaps of over 1 ms" in finding
    assert "larger tasks" not in finding
    assert page.locator(".gaps li").all_inner_texts() == [
        "7 ms at 2.297 ms: cause unknown, before c",
        "2 ms at 197 us: cause unknown, before b",
        "3 us at 9.397 ms: launch gap, before d",
    ]
    page.locator(".gaps button").nth(1).click()
    assert "For 2 ms, b had been launched" in viewer.text(".selection")
    assert (viewer.window_us[1], viewer.selection_is_on_screen) == (6000, True)


def test_a_diff_leads_with_the_change_hides_no_row_and_sorts(page, opprof):
    def rows(slow_us):
        times_us = [slow_us if n == 3 else 100 + n for n in range(60)]
        return [
            row
            for n, time_us in enumerate(times_us)
            for row in launched(f"k{n}", 3 * n, 200 + sum(times_us[:n]) + n, time_us, n + 1)
        ]

    opprof("diff", rows(20), rows(90))
    kernels = page.locator("table", has=page.get_by_role("button", name="Kernel"))
    shown = kernels.locator("tbody tr:visible")
    assert (words(shown.first), shown.count()) == ("k3 1 90 us 20 us +70 us", 50)
    kernels.get_by_role("button", name="Device time").click()
    assert (words(shown.first).split()[0], shown.count()) == ("k59", 50)
    page.get_by_role("button", name="Show all 60 rows").click()
    assert (words(shown.last).split()[0], shown.count()) == ("k3", 60)


def test_a_diff_gives_both_sides_and_says_which_time_is_which(page, opprof):
    def rows(pause_us):
        for step in range(3):
            at = step * (pause_us + 300)
            yield x(f"ProfilerStep#{step}", "user_annotation", at, pause_us + 290)
            yield from launched("gemm", at + pause_us, at + pause_us + 5, 280, step + 1)

    opprof("diff", list(rows(10)), list(rows(700)))
    headline = words(page.locator(".headline"))
    assert "Wall time 990 us Baseline wall time 300 us Change in wall time +230%" in headline
    assert "Device time 280 us was 280 us" in headline
    assert page.get_by_role("heading", name="Device time of each step").is_visible()
    new, old = page.locator("div:has(> h3:text('Findings'))").all_inner_texts()
    assert ("new:" in new, "idle 63%" in new, "old:" in old, "None." in old) == (True,) * 4
    new, old = map(words, page.locator(".lane-table tbody tr").all())
    assert ("new 3 840 us 37%" in new, "old 3 840 us 93%" in old) == (True, True)


def test_a_graph_launch_leads_back_to_the_same_kernel_and_a_missing_launch_is_said(page, opprof):
    rows = [x("cudaGraphLaunch", "cuda_runtime", 0, 9, correlation=1)]
    rows += [x(f"k{n}", "kernel", 20 * n, 15, pid=0, tid=7, correlation=1) for n in (1, 2, 3)]
    viewer = opprof("report", [*rows, x("stray", "kernel", 80, 15, pid=0, tid=7, correlation=2)])
    page.mouse.click(*viewer.point("k2"))
    page.get_by_role("button", name="Go to launch").click()
    page.get_by_role("button", name="Go to kernel: k2 (2 of 3)").click()
    viewer.press("l", "l")
    assert viewer.selected == "k2"
    page.mouse.click(*viewer.point("stray"))
    assert viewer.text(".selection p") == "The trace has no launch for this task."


def test_a_culprit_leads_to_its_line_in_the_timeline_and_the_search_finds_lines(page, view):
    lines = [("model.py:7", 0, 400), ("model.py:41", 5000, 30), ("model.py:41", 9000, 20)]
    events = [
        event("aten::contiguous", Kind.OP, 0, *span_us, args={"source": source, "code": f"y{n}"})
        for n, (source, *span_us) in enumerate(lines)
    ]
    lanes = [Lane("host", "thread 1")]
    old = Trace(lanes, [event("aten::dropout", Kind.OP, 0, 0, 12)])
    viewer = view(new=Trace(lanes, events), old=old)
    page.get_by_role("button", name="aten::contiguous").first.click()
    assert "start9 ms" in viewer.text(".selection")
    assert (viewer.window_us[1], viewer.selection_is_on_screen) == (60, True)
    page.get_by_role("button", name="aten::dropout").first.click()
    assert "old · host" in viewer.text(".selection")
    assert page.get_by_role("button", name="aten::linear").count() == 0  # it is in no trace
    for query, count in (("model.py:41", "2 matches"), ("y0", "1 match")):
        page.get_by_label("Search events").fill(query)
        assert viewer.text(".matches") == count


def test_a_search_keeps_to_the_step_and_escape_ends_it(page, opprof):
    viewer = opprof("report", kineto())  # whose kernels run after their steps have ended
    search, plain = page.get_by_label("Search events"), viewer.pixel("relu")
    search.fill("gemm")
    page.get_by_label("Step", exact=True).select_option("1")
    assert viewer.text(".matches") == "1 match in this step"
    for _ in range(2):
        search.press("Enter")
        assert "start1.402 ms" in viewer.text(".selection")
        assert viewer.selection_is_on_screen
    search.press("Escape")
    assert (search.input_value(), viewer.text(".matches")) == ("", "")
    viewer.press("0")
    assert viewer.pixel("relu") == plain


def test_a_search_hit_scrolls_into_view(page, view):
    lanes = [Lane("chip", f"core {n}", True) for n in range(40)]
    viewer = view(t=Trace(lanes, [event(f"task {n}", Kind.KERNEL, n, n, 1) for n in range(40)]))
    search = page.get_by_label("Search events")
    search.evaluate("(box) => box.scrollIntoView({ block: 'end' })")  # the lanes are below the edge
    search.fill("task 39")
    assert 0 < viewer.point("task 39")[1] < page.viewport_size["height"]
    assert viewer.read("timeline.scroller.scrollTop") > 0


def test_on_a_phone_a_table_says_that_it_has_more_columns(page, view):
    def wait_for_cue(shown):
        cue = "getComputedStyle(document.querySelector('.scroll:has(.lane-table)'), '::before')"
        return page.wait_for_function(f"() => {cue}.content.includes('more columns') === {shown}")

    view(current=device_trace())
    assert wait_for_cue("false")
    page.set_viewport_size({"width": 360, "height": 700})
    assert wait_for_cue("true")


def test_the_overviews_search_does_not_match_inside_a_path(page, visit):
    reason = "no baseline in baselines/linux-x86_64"
    tests = [Result(test=f"t.py::test_mm[{n}]", verdict="new", reason=reason) for n in (64, 128)]
    visit(results=tests)
    search, listed = page.get_by_label("Search tests"), page.locator(".results a:visible")
    search.fill("mm 64")
    assert listed.all_inner_texts() == ["t.py::test_mm[64]"]
    search.press("Escape")
    assert (search.input_value(), listed.count()) == ("", 2)
    search.fill("new baseline")
    assert listed.count() == 2


def test_going_back_returns_the_focus_to_the_link(page, visit):
    visit()
    page.get_by_role("link", name="test_decode").press("Enter")
    assert "test_decode" in page.locator("h2:focus").inner_text()
    page.go_back()
    assert "test_decode" in page.locator(".results a:focus").inner_text()


def test_the_overview_is_in_the_terminals_order(page, visit):
    results = mixed_results()
    results += [regression("a.py::test_a", change=0.15), regression("z.py::test_z", change=0.9)]
    results.append(replace(results[0], test="z.py::test_quiet", change=0.05))
    visit(results=results)
    last_words = [line.text.split()[-1] for line in table(results, verbose=True)]
    in_terminal = [word for word in last_words if "::" in word]
    assert page.locator(".results a").all_inner_texts() == in_terminal
    assert len(in_terminal) == 7


def test_ranks_share_one_timeline_even_with_clocks_apart(page, opprof):
    late_us = [0, 0, 700]
    ranks = (*job(late_us)[:2], rank_trace(2, late_us, clock_us=5_000_000))
    viewer = opprof("report", ranks)
    assert "Rank 2 is the straggler" in words(page.locator(".finding").first)
    assert words(page.locator(".collective-table tbody")).endswith("1,024 3 2.1 ms 600 us 2")
    assert viewer.read("timeline.traces.map(({ label }) => label)") == [
        "all ranks",
        *(f"rank {rank}" for rank in range(3)),
    ]
    ends_ns = """timeline.traces.map(({ slices, shiftNs }) =>
        slices.find(({ name }) => name.startsWith("nccl")).endNs + shiftNs)"""
    assert viewer.read(ends_ns) == [1_300_000] * 4
    viewer.press("]", "]")
    assert viewer.read(ends_ns) == [-410_000] * 4
    page.get_by_label("Search events").fill("waiting for rank 2")
    assert viewer.text(".matches") == "2 matches in this step"
    assert "gpubox" not in page.content()
