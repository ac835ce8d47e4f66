"""Measures how quickly the report opens and redraws, and how large it is.

    python benchmarks/report_speed.py

Needs Playwright, and Chromium on PATH. Exits with 1 if a figure misses its limit.
"""

from __future__ import annotations

import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_opprof.judge.result import Result
from pytest_opprof.model.metrics import COUNTS
from pytest_opprof.model.work import Count, Row, Work
from pytest_opprof.report.html import write_report
from pytest_opprof.traces.events import Allocation, Event, Inputs, Kind, Lane, Trace

# Reading a pixel back makes the browser finish the frame, so the time includes rasterising.
REDRAWS = """({ timeline }) => Array.from({ length: 40 }, (_, frame) => {
    timeline.showAll();
    timeline.zoom(0.6 ** (frame % 20));
    const started = performance.now();
    timeline.draw();
    timeline.painter.pen.getImageData(0, 0, 1, 1);
    return performance.now() - started;
})"""


def make_trace(steps: int, events_per_step: int, noise: random.Random) -> Trace:
    """Calls of five events each: three nested operators, a launch and a kernel."""
    streams = [Lane("device 0", f"stream {number}", True) for number in range(7, 11)]
    trace = Trace([Lane("host", "thread 1"), *streams], device="cuda")
    now_ns = correlation = 0
    for step in range(steps):
        step_start_ns = now_ns
        for call in range(events_per_step // 5):
            correlation += 1
            dur_ns = noise.randrange(10_000, 60_000)
            shapes = [[8, 128, 64 << call % 4], [64 << call % 4, 512], []]
            inputs = Inputs(shapes, ["float", "float", "Scalar"], [None, None, 1])
            for depth in range(4):
                inset_ns = depth * 1000 + noise.randrange(900)
                span_ns = (now_ns + inset_ns, dur_ns - 2 * inset_ns)
                name = f"aten::operator_{call % 25}_{depth}"
                trace.events.append(
                    Event(name, Kind.OP, 0, *span_ns, inputs=inputs, sequence=correlation)
                    if depth < 3
                    else Event("cudaLaunchKernel", Kind.LAUNCH, 0, *span_ns, correlation)
                )
            name = f"void at::native::vectorized_elementwise_kernel<4, Functor{call % 25}<float>>"
            span_ns = (now_ns + noise.randrange(5000, 9000), noise.randrange(2000, dur_ns))
            trace.events.append(Event(name, Kind.KERNEL, 1 + call % 4, *span_ns, correlation))
            trace.allocations.append(Allocation(now_ns + 500, 4096 << call % 4, 0, True))
            trace.allocations.append(Allocation(now_ns + dur_ns, -4096 << call % 4, 0, True))
            now_ns += dur_ns + noise.randrange(3000)
        # The step takes the place of its last kernel, which keeps the count exact.
        step_ns = now_ns - step_start_ns
        trace.events[-1] = Event(f"ProfilerStep#{step}", Kind.STEP, 0, step_start_ns, step_ns)
    return trace


def make_result(number: int, noise: random.Random) -> Result:
    def work() -> Work:
        ops = [
            Row(f"aten::operator_{n}", 2, noise.uniform(5, 90), 10**6, 4096, shape="[8, 128, 512]")
            for n in range(25)
        ]
        kernels = [Row(f"kernel_{n}", 2, noise.uniform(5, 90)) for n in range(25)]
        return Work(dict.fromkeys(COUNTS, Count(9, 9, 9)), ops, kernels)

    def samples_us(processes: int) -> list[list[float]]:
        return [[noise.gauss(1000, 30) for _ in range(200)] for _ in range(processes)]

    return Result(
        test=f"tests/test_model.py::test_layer[{number}]",
        verdict="unchanged",
        reason="1 ms, was 1 ms: +0.0% (-3.0% to +3.0%)",
        tolerance=0.1,
        time_us=1000,
        baseline_us=1000,
        change=0,
        change_interval=(-0.03, 0.03),
        samples_us=samples_us(1),
        baseline_samples_us=samples_us(5),
        work=work(),
        baseline_work=work(),
    )


def write(path: Path, tests: int, events_per_step: int) -> None:
    noise = random.Random(0)
    results = [make_result(number, noise) for number in range(tests)]
    write_report(path, results, lambda _: [("current", make_trace(5, events_per_step, noise))], {})


def open_and_redraw(path: Path) -> tuple[float, float]:
    """Of five fresh pages, the median seconds to open, and the median slowest redraw in ms."""
    opens_s, redraws_ms = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            started = time.perf_counter()
            page.goto(f"{path.as_uri()}#test_layer")
            page.wait_for_function("() => document.querySelector('[data-state=ready]')")
            opens_s.append(time.perf_counter() - started)
            redraws_ms.append(max(page.locator(".open .viewer").evaluate(REDRAWS)))
            page.close()
        browser.close()
    return statistics.median(opens_s), statistics.median(redraws_ms)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        large, many = Path(folder, "large.html"), Path(folder, "many.html")
        write(large, tests=1, events_per_step=40_000)
        write(many, tests=200, events_per_step=150)
        open_s, redraw_ms = open_and_redraw(large)
        figures = [
            ("200,000 events: open", open_s, 2, "s"),
            ("200,000 events: slowest redraw", redraw_ms, 50, "ms"),
            ("200,000 events: size", large.stat().st_size / 1e6, 10, "MB"),
            ("200 tests: open", open_and_redraw(many)[0], 2, "s"),
            ("200 tests: size", many.stat().st_size / 1e6, 10, "MB"),
        ]
    for name, value, limit, unit in figures:
        print(f"{name:32} {value:6.2f} {unit:2}  limit {limit} {unit}")
    return int(any(value >= limit for _, value, limit, _ in figures))


if __name__ == "__main__":
    sys.exit(main())
