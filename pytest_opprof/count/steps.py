"""Divides a trace into steps, and nests their host events by time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from pytest_opprof.traces import labels
from pytest_opprof.traces.events import DEVICE_WORK, Allocation, Event, Kind, Trace
from pytest_opprof.traces.intervals import Finder, length_ns, span_ns, union
from pytest_opprof.traces.launches import count_lost


class Node(Struct):
    event: Event
    children: list[Node] = []

    def walk(self) -> Iterator[Node]:
        """This node and everything below it, parents first."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children))


def nest(events: Iterable[Event]) -> list[Node]:
    """The outermost events, each holding those that it encloses on its own lane."""
    roots: list[Node] = []
    stack: list[Node] = []
    for event in sorted(events, key=lambda e: (e.lane, e.start_ns, -e.dur_ns)):
        while stack and not _encloses(stack[-1].event, event):
            stack.pop()
        node = Node(event)
        (stack[-1].children if stack else roots).append(node)
        stack.append(node)
    return roots


def _encloses(outer: Event, inner: Event) -> bool:
    return outer.lane == inner.lane and inner.end_ns <= outer.end_ns > inner.start_ns


WHOLE_TRACE = "the whole trace"
_HOST = (Kind.OP, Kind.REGION, Kind.LAUNCH)
# Copies that block, and MTIA's call.
_OTHER_SYNCS = ("hipMemcpyWithStream", "hipMemcpy", "cudaMemcpy", "synchronizeStream")


class Step(Struct):
    range: Event
    host: list[Event] = []  # operators, regions and runtime calls, on any thread
    device: list[Event] = []  # the kernels, copies and fills that those started
    allocations: list[Allocation] = []
    # What it allocated, less what was freed of steps' blocks since the last step ended.
    retained_bytes: int = 0
    collectives: list[Event] = []  # Ascend's, which are no kernels and so are not busy time

    @property
    def busy_ns(self) -> int:
        return length_ns(union(self.device))

    @property
    def lost_kernels(self) -> int:
        return count_lost(self.host, self.device)


def sync_finder(step: Step) -> Callable[[Event], bool]:
    """A synchronising call, where the trace has runtime calls; elsewhere, a scalar read."""
    if step.device and any(
        e.kind is Kind.LAUNCH and e.name != labels.IMPLIED_LAUNCH for e in step.host
    ):
        return lambda event: (
            event.kind is Kind.LAUNCH
            and ("Synchronize" in event.name or event.name in _OTHER_SYNCS)
        )
    return lambda event: event.name == "aten::_local_scalar_dense"


def whole_as_step(trace: Trace) -> Step:
    """For a trace that marks no steps."""
    on_device = trace.device != "cpu"
    device = [event for event in trace.events if event.kind in DEVICE_WORK]
    timed = device or trace.events
    start_ns = min(event.start_ns for event in timed)
    blocks = (block for block in trace.allocations if block.on_device == on_device)
    return Step(
        Event(WHOLE_TRACE, Kind.STEP, 0, start_ns, span_ns(timed)),
        [event for event in trace.events if event.kind in _HOST],
        device,
        sorted(blocks, key=lambda block: block.at_ns),
        collectives=[event for event in trace.events if event.kind is Kind.COLLECTIVE],
    )


def split_steps(trace: Trace) -> list[Step]:
    """Each step's events. Device work goes by the time of its launch, since it runs later."""
    ranges = sorted((e for e in trace.events if e.kind is Kind.STEP), key=lambda e: e.start_ns)
    steps = [Step(event) for event in ranges]
    in_step = Finder((event.start_ns, event.end_ns) for event in ranges)
    in_pause = Finder(
        union(e for e in trace.events if e.name == labels.PAUSED and e.kind is Kind.REGION)
    )

    def step_at(at_ns: int) -> Step | None:
        index = in_step.index(at_ns)
        return None if index is None or in_pause.index(at_ns) is not None else steps[index]

    launched_in = {step.range.correlation: step for step in steps if step.range.correlation}
    for event in trace.events:
        if event.kind in _HOST and (step := step_at(event.start_ns)):
            step.host.append(event)
            if event.correlation:
                launched_in[event.correlation] = step
    if trace.steps_apart:
        launched_in |= _without_launch_rows(trace, steps)
    for event in trace.events:
        if event.kind in DEVICE_WORK and (step := launched_in.get(event.correlation)):
            step.device.append(event)
        elif event.kind is Kind.COLLECTIVE and (step := launched_in.get(event.correlation)):
            step.collectives.append(event)

    on_device = trace.device != "cpu"
    # For frees, a step reaches back to the end of the one before.
    in_cycle = Finder(
        (before.end_ns + 1 if before else 0, event.end_ns)
        for before, event in zip([None, *ranges], ranges, strict=False)
    )
    born_outside: set[int] = set()  # in setup, or while an item was fetched
    for allocation in sorted(trace.allocations, key=lambda block: block.at_ns):
        if allocation.on_device != on_device:
            continue
        if step := step_at(allocation.at_ns):
            step.allocations.append(allocation)
        if allocation.size_bytes > 0 and step is None:
            born_outside.add(allocation.address)
        elif allocation.size_bytes < 0 and allocation.address in born_outside:
            born_outside.remove(allocation.address)
        elif (index := in_cycle.index(allocation.at_ns)) is not None:
            steps[index].retained_bytes += allocation.size_bytes
    return steps


def _without_launch_rows(trace: Trace, steps: list[Step]) -> dict[int, Step]:
    """Kineto leaves out some kinds of launch, and a device's clock is too far off to go by.

    Runtime calls are numbered in order, and we synchronise just before and after each step.
    """
    calls = [event for event in trace.events if event.kind is Kind.LAUNCH and event.correlation > 0]
    work = {event.correlation for event in trace.events if event.kind in DEVICE_WORK}
    unclaimed = work - {event.correlation for event in calls} - {0}
    found: dict[int, Step] = {}
    for step in steps if unclaimed else ():
        before = [call.correlation for call in calls if call.start_ns < step.range.start_ns]
        after = [call.correlation for call in calls if call.start_ns > step.range.end_ns]
        if before and after:
            first, last = max(before), min(after)
            found |= {number: step for number in unclaimed if first < number < last}
    return found
