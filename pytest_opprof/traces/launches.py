"""Checks launches against the device work that answered them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_opprof.traces.events import DEVICE_WORK, Event, Kind, Trace


def starts_kernel(event: Event) -> bool:
    """Whether this is a runtime call that a kernel must follow."""
    name = event.name
    return (
        "Launch" in name
        and event.kind is Kind.LAUNCH
        and ("Kernel" in name or "GraphLaunch" in name)
    )


def count_lost(host: Iterable[Event], device: Iterable[Event]) -> int:
    """Launches that no device row answers. Lost kernels would read as a speed-up."""
    answered = {event.correlation for event in device if event.kind in DEVICE_WORK}
    lanes_busy_until_ns: dict[int, int] = {}
    lost = 0
    launches = []
    capturing = 0  # a launch then only adds its kernel to a graph
    calls = (event for event in host if event.kind is Kind.LAUNCH)
    for call in sorted(calls, key=lambda e: (e.start_ns, -e.dur_ns)):
        capturing = max(0, capturing + ("BeginCapture" in call.name) - ("EndCapture" in call.name))
        launches += [call] if starts_kernel(call) and not capturing else []
    for index, launch in enumerate(launches):
        # A runtime call may make a driver call, and the kernel then answers only one of them.
        if launch.start_ns < lanes_busy_until_ns.get(launch.lane, launch.start_ns):
            continue
        lanes_busy_until_ns[launch.lane] = launch.end_ns
        inner = (e for e in launches[index + 1 : index + 4] if e.lane == launch.lane)
        nest = [launch, *(e for e in inner if e.start_ns < launch.end_ns)]
        lost += not any(event.correlation in answered for event in nest)
    return lost


def count_lost_in_steps(trace: Trace) -> int:
    """Also by the steps themselves, since Ascend writes no launch for a kernel that it lost."""
    device = [event for event in trace.events if event.kind in DEVICE_WORK]
    answers = Counter(event.correlation for event in device if event.correlation)
    host = [event for event in trace.events if event.kind in (Kind.LAUNCH, Kind.OP)]
    lost = 0
    by_calls: dict[int, list[int]] = defaultdict(list)
    for step in (event for event in trace.events if event.kind is Kind.STEP):
        own = [event for event in host if step.start_ns <= event.start_ns <= step.end_ns]
        kernels = sum(answers[number] for number in {event.correlation for event in own})
        lost += count_lost(own, device)
        by_calls[sum(event.kind is Kind.OP for event in own)].append(kernels)
    short = sum(max(steps) - kernels for steps in by_calls.values() for kernels in steps)
    return max(lost, short, not device)
