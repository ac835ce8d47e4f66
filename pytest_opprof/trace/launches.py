"""Checks launches against the device work that answered them."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_opprof.trace.model import DEVICE_WORK, Event, Kind, Trace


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
    launches = sorted(filter(starts_kernel, host), key=lambda e: (e.start_ns, -e.dur_ns))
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
    """A step without any device work counts as one more."""
    device = [event for event in trace.events if event.kind in DEVICE_WORK]
    answered = {event.correlation for event in device}
    launches = [event for event in trace.events if event.kind is Kind.LAUNCH]
    lost = 0
    for step in (event for event in trace.events if event.kind is Kind.STEP):
        own = [one for one in launches if step.start_ns <= one.start_ns <= step.end_ns]
        lost += count_lost(own, device)
        lost += not any(one.correlation and one.correlation in answered for one in own)
    return lost
