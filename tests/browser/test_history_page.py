"""The history page as a reader meets it."""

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
