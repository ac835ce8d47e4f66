"""Bubbles, their causes, and the findings."""

import pytest
from trace_samples import launched, swimlane


def stream(count, dur, gap, *, host_late=False, copy_us=0):
    rows, ts = [], 10_000
    for n in range(count):
        rows += launched("gemm", ts - 3 if host_late else 3 * n, ts, dur, 2 * n + 1)
        if copy_us:
            rows += launched("Memcpy DtoH", 1, ts + dur, copy_us, 2 * n + 2, cat="gpu_memcpy")
        ts += dur + copy_us + gap
    return rows


def cores(used, dur, gap, count=12, listed=8):
    tasks = [(c + 1, n * (dur + gap), dur, "add") for c in range(used) for n in range(count)]
    return swimlane(tasks, cores=listed)


@pytest.mark.parametrize(
    ("content", "kinds", "words"),
    [
        (stream(40, 200, 2), [], ""),
        (cores(8, 50, 1), [], ""),
        (stream(40, 200, 200, host_late=True), ["bubbles"], "idle 49% of the time: 7.8 ms in 39"),
        (cores(8, 50, 50), ["bubbles"], "idle 48%"),
        (stream(40, 200, 2, copy_us=100), ["copies"], "39 copies, mostly Memcpy DtoH"),
        (cores(2, 50, 1), ["few_lanes"], "2.0 of 8 cores work at once, and 6 never do"),
        (cores(8, 2, 3), ["bubbles", "short_tasks"], "96 of 96 run for under 10 us (median 2 us)"),
        (stream(40, 2, 3), ["bubbles", "short_tasks"], "take 117 us to start"),
    ],
)
def test_each_signal_and_none_when_healthy(summary, content, kinds, words):
    findings = summary(content)["findings"]
    assert [finding["kind"] for finding in findings] == kinds
    assert words in " ".join(finding["text"] for finding in findings)
    assert all(finding["remedy"] for finding in findings)


def test_a_long_stall_after_the_launch_is_no_launch_cost(summary):
    rows = stream(20, 200, 3)
    rows += launched("gemm", 100, 40_000, 200, 98) + launched("gemm", 103, 45_000, 200, 99)
    found = summary(rows)
    (finding,) = found["findings"]
    assert "and 30.7 ms of that in 2 gaps of over 1 ms" in finding["text"]
    assert "does not show what it waited for" in finding["text"]
    assert "larger" not in finding["remedy"]
    causes_us = found["lanes"][0]["bubble_us"]
    assert (causes_us["launch_gap"], causes_us["unknown"]) == (57, 30_743)


def test_copies_that_compute_hides_are_healthy(summary):
    rows = stream(10, 200, 2)
    rows += launched("Memcpy HtoD", 40, 10_300, 1000, 99, cat="gpu_memcpy", stream=20)
    found = summary(rows)
    assert (found["findings"], found["overlap"]["exposed_copy_us"]) == ([], 10)


def test_a_streams_bubbles_are_split_by_cause(summary):
    rows = [
        *launched("first", 0, 10, 10, 1),
        *launched("launched late", 118, 125, 10, 2),
        *launched("on another stream", 121, 130, 370, 3, stream=20),
        *launched("waits for it", 124, 503, 10, 4),
    ]
    lane = summary(rows)["lanes"][0]
    assert (lane["name"], lane["bubbles"]) == ("stream 7", 2)
    assert lane["bubble_us"] == {"host_late": 100, "other_lane": 365, "launch_gap": 8, "unknown": 0}


def test_a_cores_bubble_is_split_at_its_last_predecessor(summary):
    tasks = [(1, 0, 10, "a"), (2, 0, 40, "b"), (2, 40, 30, "c"), (1, 45, 10, "d")]
    lane = summary(swimlane(tasks, cores=2, dependencies=[(1, 3)]))["lanes"][0]
    assert lane["bubble_us"] == {"host_late": 0, "other_lane": 30, "launch_gap": 5, "unknown": 0}
