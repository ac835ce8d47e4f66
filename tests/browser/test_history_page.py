"""The history page as a reader meets it."""

import random
import re

from pytest_opprof.history.over_time import History, Line, Point, Stop
from pytest_opprof.history.page import write_page


def test_charts_are_drawn_pointed_at_and_filtered(page, tmp_path):
    stops = [Stop(f"{n:02}" * 20, f"2025-01-{n + 1:02}", "<img src=x>") for n in range(10)]
    history = History(stored=False, stops=stops)
    for test, machine, later_us in (("slows", "a", 150), ("slows", "b", 100), ("stays", "a", 100)):
        times_us = [100.0] * 5 + [later_us] * 5
        points = [Point(n, us, (us - 5, us + 5)) for n, us in enumerate(times_us)]
        history.points[Line(test, None, machine), "time_us"] = points
    write_page(tmp_path / "history.html", history)
    page.goto((tmp_path / "history.html").as_uri())

    mark = page.locator("#test-0 text.worse")
    mark.hover(force=True)
    assert page.inner_text(".pointer").splitlines() == [
        "0505050505 2025-01-06 <img src=x>",
        "150 us (145 us to 155 us) on a",
        "shift: 100 us → 150 us (+50%)",
        "100 us (95 us to 105 us) on b",
    ]
    page.click("#only-shifted")
    assert page.locator(".history:visible h3").all_inner_texts() == ["slows"]
    page.locator(".machine").first.click()
    mark.wait_for(state="detached")
    page.fill("#filter", "nothing")
    assert page.is_visible("#no-match")


def write_runs(tmp_path, **times_us):
    """A commit's hash starts with its number."""
    count = max(map(len, times_us.values()))
    history = History(False, [Stop(f"{n:02}" * 20, "2025-01-01", "main") for n in range(count)])
    for test, series_us in times_us.items():
        points = [Point(n, time_us) for n, time_us in enumerate(series_us)]
        history.points[Line(test, None, "linux"), "time_us"] = points
    write_page(tmp_path / "history.html", history)
    return (tmp_path / "history.html").as_uri()


def test_a_gradual_rise_is_one_stretch_and_a_jump_after_it_stays_a_jump(page, tmp_path):
    noise = random.Random(0)
    levels_us = [100] * 15 + [100 * 1.3 ** (n / 30) for n in range(30)] + [130] * 20 + [180] * 15
    page.goto(write_runs(tmp_path, creeps=[us * noise.gauss(1, 0.01) for us in levels_us]))
    jump, rise = page.locator(".shifts tbody tr").all_inner_texts()
    assert ("bisect 6464646464 6565656565" in jump, "gradually" in jump) == (True, False)
    first, last = map(int, re.search(r"bisect (\d\d)\d+ (\d\d)", rise).groups())
    assert (abs(first - 15) <= 2, abs(last - 45) <= 2, "gradually" in rise) == (True,) * 3
    page.locator(".stretch").hover(force=True)
    assert "gradually" in page.inner_text(".pointer")


def test_the_heading_counts_what_the_filter_leaves(page, tmp_path):
    page.goto(write_runs(tmp_path, slows=[1.0] * 5 + [2.0] * 5, gains=[2.0] * 5 + [1.0] * 5))
    for wanted, heading in [("slows", "1 of 2 shifts"), ("none", "0 of 2"), ("", "2 shifts")]:
        page.fill("#filter", wanted)
        assert page.inner_text("main > h3").startswith(heading)
        assert page.is_visible(".shifts") == (wanted != "none")


def test_a_tap_shows_the_figures_until_the_next(page, tmp_path):
    size = {"width": 390, "height": 800}
    with page.context.browser.new_context(viewport=size, has_touch=True, offline=True) as context:
        phone = context.new_page()
        phone.goto(write_runs(tmp_path, stays=[100.0] * 10))
        phone.tap("[data-metric=time_us] svg")
        assert phone.is_visible(".pointer")
        assert "100 us on linux" in phone.inner_text(".pointer")
        phone.tap(".history h3")
        assert not phone.is_visible(".pointer")
