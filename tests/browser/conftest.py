import shutil

import pytest
from report_samples import device_trace, mixed_results, regression
from viewer import Viewer, missing

from pytest_opprof.report.html import write_report

DESKTOP = {"width": 1200, "height": 900}


# Not for the session: Playwright keeps an event loop running, which other tests would meet.
@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one takes longer than most of them."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        missing("chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        context = browser.new_context(viewport=DESKTOP, offline=True)
        context.set_default_timeout(15_000)
        page, problems = context.new_page(), []
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        local = ("file:", "blob:", "data:")
        context.on("request", lambda sent: sent.url.startswith(local) or problems.append(sent.url))
        yield page, problems
        browser.close()


@pytest.fixture
def page(tab):
    """A page on which any console error, dialog or network request fails the test."""
    page, problems = tab
    problems.clear()
    page.set_viewport_size(DESKTOP)
    page.emulate_media(color_scheme="light")
    yield page
    assert problems == []


@pytest.fixture
def visit(page, tmp_path):
    def visit(fragment="", results=None, failed_tests=(), **traces):
        path = tmp_path / "opprof.html"
        extra = {"failed_tests": failed_tests} if failed_tests else {}
        write_report(path, results or mixed_results(), lambda _: list(traces.items()), {}, **extra)
        page.goto(f"{path.as_uri()}#{fragment}")

    return visit


@pytest.fixture
def view(page, visit):
    def view(**traces):
        visit("test_block", [regression()], **traces or {"current": device_trace()})
        return Viewer(page)

    return view
