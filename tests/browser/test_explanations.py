"""The report says what went wrong, agrees with itself, and links to the right call."""

import pytest
from msgspec.structs import replace
from report_samples import event, mixed_results, regression
from trace_samples import kineto, save
from viewer import Viewer

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.cli import main
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.headroom import Headroom, Peaks, Place
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.timing import Timing
from pytest_opprof.model.work import Count, Row, Work
from pytest_opprof.traces.events import Kind, Lane, Trace

LINE = "model.py:7"


def words(locator):
    return " ".join(locator.inner_text().split())


def calls(*rows):
    """A trace of operators, 1 ms apart. Each row is a name, a module and a time."""
    events = [
        event(name, Kind.OP, 0, 1000 * n, time_us, args={"source": LINE, "module": module})
        for n, (name, module, time_us) in enumerate(rows)
    ]
    return Trace([Lane("host", "thread 1")], events)


def added(name, module=""):
    return Culprit(None, Row(name, 1, 10.0, source=LINE, module=module))


def table_under(page, heading):
    return page.locator(f".open h3:text('{heading}') ~ .scroll").first


def with_headroom(speed=1.0):
    peaks = Peaks("measured on cpu", {"float32": 80e9 * speed}, {0: 1e10}, speed)
    places = [
        Place("aten::mm", LINE, "head", "compute", 400, 500, 1, 16_000_000, 1_000_000),
        Place("outside operators", "", "", "overhead", 0, 100),
    ]
    return regression(headroom=Headroom(1000, 400, 400, places, peaks=peaks))


@pytest.mark.parametrize(
    ("metric", "first", "column"),
    [
        ("time_us", "aten::mm", "Time"),
        ("peak_bytes", "aten::cat", "Live at the peak"),
        ("syncs", "aten::item", "Syncs"),
    ],
)
def test_a_broken_budget_names_operators_and_lines(page, visit, metric, first, column):
    rows = [
        Row("aten::cat", 1, 20.0, peak_bytes=4000, source=LINE, code="step(x)"),
        Row("aten::mm", 1, 900.0, source=LINE, code="step(x)"),
        Row("aten::item", 1, 5.0, syncs=1, source=LINE, code="step(x)"),
    ]
    result = regression(verdict="over_budget", metric=metric, work=Work({}, rows), culprits=[])
    visit("test_block", [result])
    table = table_under(page, "What uses most of the budget")
    assert words(table.locator("td").first) == f"{first} {LINE} step(x)"
    assert column in words(table.locator("thead"))


def test_a_link_goes_to_a_typical_call_in_its_own_module(page, visit):
    times_us = [("attn", 900), ("head", 10), ("head", 800), ("head", 12), ("attn", 850)]
    trace = calls(*(("aten::mm", module, time_us) for module, time_us in times_us))
    culprits = [added("aten::mm", "head"), added("aten::mm", "tail")]
    visit("test_block", [regression(culprits=culprits)], new=trace)
    table_under(page, "Likely causes").locator(".link").click()  # the tail has no call, so no link
    details = Viewer(page).text(".selection")
    assert ("duration12 us" in details, "modulehead" in details) == (True, True)


def test_a_link_skips_calls_inside_other_operators(page, visit):
    spans_us = [("aten::to", 0, 90), ("aten::copy_", 1, 5), ("aten::copy_", 9, 5)]
    spans_us += [("aten::copy_", 20, 60), ("aten::copy_", 100, 30)]
    events = [event(name, Kind.OP, 0, *span_us) for name, *span_us in spans_us]
    result = regression(culprits=[Culprit(None, Row("aten::copy_", 1, 30.0))])
    visit("test_block", [result], new=Trace([Lane("host", "thread 1")], events))
    table_under(page, "Likely causes").locator(".link").click()
    assert "start100 us" in Viewer(page).text(".selection")


def test_a_collective_leads_to_the_operator_that_starts_it(page, visit):
    work = Work({}, collectives=[Row("all_reduce among 2 ranks", 1, source=LINE)])
    trace = calls(("aten::mm", "", 90), ("c10d::allreduce_", "", 20), ("aten::mm", "", 80))
    visit("test_block", [regression(work=work)], new=trace)
    page.get_by_role("button", name="all_reduce among").click()
    assert Viewer(page).selected == "c10d::allreduce_"


def test_a_row_that_is_gone_links_only_to_the_old_code(page, visit):
    result = regression(culprits=[Culprit(added("aten::relu", "head").new, None)])
    new = calls(("aten::gelu", "head", 50), ("aten::relu", "attn", 60))
    visit("test_block", [result], new=new)
    assert table_under(page, "Likely causes").locator(".link").count() == 0
    page.goto("about:blank")
    visit("test_block", [result], new=new, old=calls(("aten::relu", "head", 5)))
    table_under(page, "Likely causes").locator(".link").click()
    assert "old · host" in Viewer(page).text(".selection")


def test_back_after_a_link_returns_to_its_row(page, visit):
    page.set_viewport_size({"width": 1280, "height": 500})
    visit(results=[regression(culprits=[added("aten::mm")])], new=calls(("aten::mm", "", 10)))
    page.get_by_role("link", name="test_block").click()
    link = table_under(page, "Likely causes").locator(".link")
    link.scroll_into_view_if_needed()
    scrolled_px = page.evaluate("scrollY")
    link.click()
    page.wait_for_function(f"() => scrollY > {scrolled_px}")
    page.go_back()
    assert words(page.locator(".open .link:focus")) == "aten::mm"
    assert page.evaluate("scrollY") == scrolled_px
    page.go_forward()
    page.locator(".lanes:focus").wait_for()
    page.go_back()
    page.go_back()
    page.locator(".overview").wait_for()


def test_a_search_hits_details_are_on_screen(page, view):
    page.set_viewport_size({"width": 1280, "height": 800})
    lanes = [Lane("chip", f"core {n}", True) for n in range(40)]
    viewer = view(t=Trace(lanes, [event(f"task {n}", Kind.KERNEL, n, n, 1) for n in range(40)]))
    search = page.get_by_label("Search events")
    search.evaluate("(box) => box.scrollIntoView({ block: 'center' })")
    search.fill("task 0")
    search.press("Enter")
    details = page.locator(".selection").bounding_box()
    assert details["y"] + details["height"] <= 800
    assert viewer.selection_is_on_screen
    assert search.bounding_box()["y"] >= 0


def test_a_test_that_failed_by_an_assertion_is_counted(page, visit):
    passing, _, failing, _ = mixed_results()
    visit(results=[passing], failed_tests=[passing.test, "t.py::test_<i>unmeasured"])
    heading = page.locator(".overview h2")
    assert words(heading) == "1 measurement, 2 tests failed by an assertion or error"
    assert "t.py::test_<i>unmeasured" in words(page.get_by_role("alert"))
    assert words(page.locator(".results .tag")) == "test failed"
    page.goto("about:blank")
    visit(results=[passing, failing], failed_tests=[failing.test])
    assert words(heading) == "2 measurements, 1 failing"


def test_a_regression_of_the_base_branch_says_why_it_passes(page, visit):
    visit(results=[regression(fails=False, base_commit="ab" * 20)])
    assert words(page.locator(".overview h2")).endswith("1 already regressed on the base branch")
    assert words(page.locator(".results .tag")) == "passes: base at fault"


def test_a_check_that_could_not_be_made_says_why_it_fails(page, visit):
    visit("test_block", [regression(verdict="not_compared", reason="no kernel ran")])
    assert "a check that was due could not be made" in words(page.locator(".verdict"))


@pytest.mark.parametrize(
    ("has_baseline", "product_us", "profiled_us", "shown"),
    [(True, 9000.0, 70_000.0, "8.98 ms"), (False, 63_000.0, 70_000.0, "9 ms")],
    ids=["stalls that the row escaped", "stalls in the row"],
)
def test_a_busy_machine_does_not_distort_operators_times(
    page, visit, has_baseline, product_us, profiled_us, shown
):
    rows = [Row("aten::mm", 1, product_us)]
    work = Work({"flops": Count(1, 1, 1)}, rows, profiled_us=profiled_us)
    samples = [Timing([10_000.0] * 30, [10_000.0] * 30, [0.0] * 30)]
    record = Record(None, Conditions("cpu", 1), Environment(*"abcdef"), work, samples)
    evidence = Evidence(test="test_block", record=record, missing="no baseline")
    if has_baseline:
        evidence = replace(evidence, baseline=record, missing=None)
    visit("test_block", [decide(evidence, Rules()).result])
    assert words(table_under(page, "Operators").locator("td").nth(2)) == shown


def test_a_lowered_roof_agrees_with_its_note(page, visit):
    visit("test_block", [with_headroom(speed=0.5)])
    assert "float32, 40 GFLOP/s (50% of its peak)" in page.text_content(".roofline")
    note = words(page.get_by_text("Peaks measured"))
    assert "80 GFLOP/s in float32" in note
    assert note.endswith("ran at 50% of that, so the roof is 40 GFLOP/s in float32.")


def test_the_overview_leads_to_headroom_and_its_places_to_the_timeline(page, visit):
    trace = calls(("aten::mm", "attn", 90), ("aten::mm", "head", 20))
    visit(results=[with_headroom()], new=trace)
    row = words(page.locator(".results tbody"))
    assert f"40% of its limit. Most to gain: 500 us, aten::mm at {LINE}" in row
    page.get_by_role("link", name="Headroom").click()
    assert page.locator("h3:focus").bounding_box()["y"] < 100
    page.locator(".headroom .link").click()
    assert "modulehead" in Viewer(page).text(".selection")


def test_traces_of_the_same_name_show_their_folders(page, tmp_path):
    names = ["before/run/t.json", "after/run/t.json", "after/run/other.json"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    paths = [str(save(tmp_path / name, kineto())) for name in names]
    main(["report", *paths, f"--html={tmp_path / 'report.html'}"])
    page.goto((tmp_path / "report.html").as_uri())
    assert {*page.locator(".overview a").all_inner_texts()} == {*names[:2], "other.json"}
    main(["diff", *paths[:2], f"--html={tmp_path / 'diff.html'}"])
    page.goto((tmp_path / "diff.html").as_uri())
    labels = Viewer(page).read("timeline.traces.map(({ label }) => label)")
    assert labels == [f"new: {names[1]}", f"old: {names[0]}"]
