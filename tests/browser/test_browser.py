"""The report as a reader meets it: opened from a file, in Chromium."""

import json
from pathlib import Path

import pytest
from report_samples import AWKWARD, device_trace, event, regression
from viewer import Viewer

from pytest_opprof.report.message import anchor
from pytest_opprof.traces.chrome import to_chrome
from pytest_opprof.traces.events import Kind, Lane, Trace


def test_the_overview_sorts_filters_and_searches(page, visit):
    def listed():
        return page.locator(".results tbody tr:visible .badge").all_inner_texts()

    visit()
    assert listed() == ["regressed", "new", "improved", "unchanged"]
    page.get_by_role("button", name="Time").click()
    assert listed() == ["improved", "regressed", "unchanged", "new"]
    page.get_by_role("button", name="Time").click()
    assert listed() == ["unchanged", "regressed", "improved", "new"]
    page.get_by_label("Search tests").fill("TEST_BLOCK")
    assert listed() == ["unchanged", "regressed"]
    page.locator("[data-filter=regressed]").click()
    assert listed() == ["regressed"]
    page.get_by_label("Search tests").fill("absent")
    assert page.get_by_text("No test matches").is_visible()


def test_links_and_anchors_open_one_test(page, visit):
    def opened(label):
        page.get_by_role("heading", name=label).wait_for()
        return page.locator("section:visible").count() == 1

    visit(anchor("tests/test_small.py::test_block", None))
    assert opened("test_small.py::test_block")
    page.locator(".open").get_by_text("All tests").click()
    page.get_by_role("link", name="test_fresh").click()
    assert opened("test_fresh")
    page.go_back()
    assert opened("4 measurements")
    visit("test_block")
    assert opened("test_model.py::test_block")
    visit("no_such_test%")
    assert opened("4 measurements")
    assert 'has no test "no_such_test%"' in page.get_by_role("alert").inner_text()


def test_zoom_and_pan(page, view):
    viewer = view()
    assert viewer.window_us == [0, 2200]
    x, y = viewer.point("gemm_kernel")
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function("() => document.querySelector('.viewer').timeline.spanNs < 2.2e6")
    assert viewer.point("gemm_kernel")[0] == pytest.approx(x, abs=1)
    page.mouse.down()
    page.mouse.move(x - 100, y)
    page.mouse.up()
    assert viewer.point("gemm_kernel")[0] == pytest.approx(x - 100, abs=1)
    start_us, span_us = viewer.window_us
    viewer.press("d")
    assert viewer.window_us[0] > start_us
    viewer.press("w")
    assert viewer.window_us[1] < span_us
    viewer.press("0", "s", "a")
    assert viewer.window_us == [0, 2200]


def test_a_drag_pans_without_selecting_and_only_a_sideways_wheel_pans(page, view):
    viewer = view()
    viewer.press("w", "w")
    x, y = viewer.point("ProfilerStep#1")[0] - 450, viewer.point("gemm_kernel")[1]
    start_us, span_us = viewer.window_us
    us_per_px = 1 / viewer.read("timeline.pxPerNs * 1000")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 60, y + 300, steps=3)  # and out of the lanes
    page.mouse.up()
    assert viewer.window_us == pytest.approx([start_us - 60 * us_per_px, span_us])
    assert viewer.text(".selection") == ""
    page.mouse.move(x, y)
    page.mouse.wheel(60, 0)
    page.wait_for_function(
        f"() => document.querySelector('.viewer').timeline.startNs > {1000 * start_us - 1}"
    )
    scrolled_px = page.evaluate("scrollY")
    page.mouse.wheel(0, -50)
    page.wait_for_function(f"() => scrollY < {scrolled_px}")
    assert viewer.window_us == pytest.approx([start_us, span_us])


def test_a_change_of_theme_repaints_the_lanes_by_itself(page, view):
    view()
    corner = """(dark) => {
        const pen = document.querySelector("canvas").getContext("2d");
        return dark === pen.getImageData(0, 0, 1, 1).data[0] < 128;
    }"""
    for scheme in ("light", "dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.wait_for_function(corner, arg=scheme == "dark").json_value()


def test_hover_names_operators_idle_gaps_and_memory(page, view):
    viewer = view()
    page.mouse.move(*viewer.point("aten::mm"))
    assert viewer.text(".tooltip") == "aten::mm\n150 us · operator\n[64,32] [32,16]"
    page.mouse.move(*viewer.point("idle"))
    assert viewer.text(".tooltip") == "idle\n200 us · the host was late"
    x, y = viewer.read("[timeline.xAt(650e3), timeline.tracks.at(-1).top + 9]")
    viewer.root.locator("canvas").hover(position={"x": x, "y": y})
    assert viewer.text(".tooltip") == "6 kB held"


def test_a_kernel_leads_to_its_launch_and_back(page, view):
    viewer = view()
    page.mouse.click(*viewer.point("relu_kernel"))
    page.get_by_role("button", name="Go to launch").click()
    assert viewer.selected == "cudaLaunchKernel"
    assert "630 us" in viewer.text(".selection")
    page.keyboard.press("l")
    assert viewer.selected == "relu_kernel"


def test_the_keyboard_alone_reaches_events(view):
    viewer = view()
    viewer.press("ArrowDown")
    assert viewer.selected in ("gemm_kernel", "relu_kernel")
    viewer.press(*["ArrowDown"] * 4)
    assert viewer.selected == "forward"
    viewer.press("ArrowLeft", "f")
    assert viewer.selected == "aten::copy_"
    assert viewer.window_us == [10, 120]
    viewer.press("Escape")
    assert viewer.text(".selection") == ""


def test_search_dims_the_rest_and_steps_through_matches(page, view):
    viewer = view()
    gemm, relu = viewer.pixel("gemm_kernel"), viewer.pixel("relu_kernel")
    viewer.press("/", "G", "E", "M", "M")
    assert viewer.text(".matches") == "2 matches"
    assert viewer.pixel("gemm_kernel") == gemm
    assert viewer.pixel("relu_kernel") != relu
    for start in ("280 us", "1.48 ms", "280 us"):
        page.keyboard.press("Enter")
        assert start in viewer.text(".selection")


def test_a_pair_shares_one_scale_and_lines_up_a_step(view):
    viewer = view(main=device_trace(), change=device_trace(stretch=2))
    assert viewer.window_us == [0, 4400]
    viewer.press("]", "]")
    assert viewer.window_us == [0, 2000]
    zero_x = viewer.root.locator("canvas").bounding_box()["x"] + viewer.read("timeline.xAt(0)")
    old_x, new_x = (viewer.point("ProfilerStep#1", trace)[0] - zero_x for trace in (0, 1))
    assert new_x == pytest.approx(2 * old_x)


def test_a_selection_scrolls_to_its_lane(view):
    lanes = [Lane("chip", f"core {n}", True) for n in range(72)]
    events = [event(f"task {n}", Kind.KERNEL, n, 0, 5) for n in range(72)]
    viewer = view(current=Trace(lanes, events))
    viewer.press("/", "7", "1", "Enter")
    assert viewer.selected == "task 71"
    assert viewer.read("timeline.selected.track.top - timeline.scroller.scrollTop") < 900


def test_the_download_is_the_chrome_trace(page, view):
    trace = device_trace()
    details = {"ts": 1, "grid": [1, 2], "occupancy": 0.5, "async": True, "queued": None}
    for name in (AWKWARD, "\udc80 \\udc80 \\\udc80 🙂\0"):
        trace.events.append(event(name, Kind.OTHER, 1, 5.001, 0.002, args=details))
    view(current=trace)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download trace").click()
    assert download.value.suggested_filename.endswith(".pt.trace.json")
    data = Path(download.value.path()).read_bytes()
    assert json.loads(data) == json.loads(to_chrome(trace))
    assert b'"rank": 0' in data


def test_perfetto_gets_the_trace_after_it_answers(page, view):
    viewer = view()
    page.evaluate("() => { window.open = () => null; }")
    page.get_by_role("button", name="Open in Perfetto").click()
    assert "Download the trace" in viewer.text(".share-status")
    # An empty frame stands in for Perfetto's tab.
    page.evaluate(
        """() => {
            const tab = document.body.appendChild(document.createElement("iframe")).contentWindow;
            tab.postMessage = (data, origin) => {
                if (data !== "PING")
                    window.sent = [new TextDecoder().decode(data.perfetto.buffer), origin];
                else dispatchEvent(new MessageEvent("message", { data: "PONG", source: tab }));
            };
            window.open = () => tab;
        }"""
    )
    page.get_by_role("button", name="Open in Perfetto").click()
    sent, origin = page.wait_for_function("() => window.sent").json_value()
    assert json.loads(sent) == json.loads(to_chrome(device_trace()))
    assert origin == "https://ui.perfetto.dev"


def test_text_stays_text(page, visit):
    slices = [event(AWKWARD, Kind.OP, 0, 0, 5, args={AWKWARD: AWKWARD})]
    traces = {AWKWARD: Trace([Lane(AWKWARD, AWKWARD)], slices), "empty": Trace()}
    visit(anchor(AWKWARD, None), [regression(AWKWARD)], **traces)
    viewer = Viewer(page)
    page.mouse.click(*viewer.point(AWKWARD))
    assert viewer.selected == page.locator(".open h2").text_content() == AWKWARD
    assert page.locator("img").count() == 0


def test_an_empty_trace_opens(view):
    view(current=Trace()).press("ArrowDown", "w", "]", "f", "l", "Enter")


def test_dark_and_narrow(page, view):
    viewer = view()
    light = viewer.pixel("gemm_kernel")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.querySelector('canvas').width < 360")
    assert sum(viewer.pixel("gemm_kernel")) < sum(light)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_text("All tests").click()
    page.locator(".overview").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
