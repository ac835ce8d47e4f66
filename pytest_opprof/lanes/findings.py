"""What is wrong with a device's timeline, in plain words. A healthy one gets no finding."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from statistics import median

from msgspec import Struct

from pytest_opprof.lanes.swimlanes import (
    MOST_SCHEDULING_NS,
    Cause,
    LaneUse,
    Swimlanes,
    analyse,
    describe_cores,
    exposed_ns,
    is_compute,
    total_by_cause_ns,
)
from pytest_opprof.model.units import format_us, plural
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Trace
from pytest_opprof.traces.intervals import length_ns, span_ns, union

_IDLE_SHARE = 0.25
_COPY_SHARE = 0.10
_BUSY_LANES_SHARE = 0.5
_SHORT_TASK_NS = 10_000
_FEWEST_SHORT_TASKS = 10
_LONG_GAP_NS = 1_000_000  # long enough to look at one by one
_SCHEDULING_SHARE = 0.25
_COMMUNICATION_SHARE = 0.5
_SPLIT_SHARE = 0.5  # most of the work, so that its tiles are the first thing to change
# On PyPTO's simulator, a softmax gains from smaller tiles at 38% and loses from them at 61%.
_QUEUED_SHARE = 0.5

_CAUSES = {
    Cause.HOST_LATE: (
        "the host had not launched the next task",
        "Remove syncs such as .item(), move Python and data loading off the path, or capture the "
        "step in a graph.",
    ),
    Cause.OTHER_LANE: (
        "the next task was waiting on another lane",
        "Shorten the chain of dependencies, or split the tasks that others wait for.",
    ),
    Cause.LAUNCH_GAP: (
        "the next task was ready but not yet started",
        "Use fewer, larger tasks, so that the scheduler has less to do.",
    ),
    Cause.UNKNOWN: (
        "the trace does not show why",
        "Record the host's launches or the tasks' dependencies too, to see what they wait for.",
    ),
}
_STALLED = (
    "the next task had been launched well before, and the trace does not show what it waited for",
    "Such stalls are not a cost of launching. Look at the longest gaps for a wait on an event, "
    "a host thread, another process or another rank.",
)


class Finding(Struct):
    kind: str  # the name of the function below that found it
    share: float  # the figure that raised it, as a fraction
    text: str
    remedy: str


def find_findings(lanes: Swimlanes) -> list[Finding]:
    """Idle cores have several causes with opposite remedies, so a cause displaces its symptoms."""
    if batches := _small_batches(lanes):
        idle: list[Finding | None] = [batches]
        short = None
    else:
        short = _short_tasks(lanes)
        bubbles = _bubbles(lanes, tasks_are_short=short is not None)
        wants_larger = short or (bubbles and _main_cause(lanes) is Cause.LAUNCH_GAP)
        idle = [bubbles, None if wants_larger else _few_lanes(lanes)]
    if split := _split_reduction(lanes):  # more tiles might split the axis further
        idle = [finding for finding in idle if finding and finding.kind != "few_lanes"]
    found = (split, *idle, _copies(lanes), short, _communication(lanes))
    return [finding for finding in found if finding is not None]


def notes_on_cores(trace: Trace) -> tuple[list[str], list[str]]:
    """PyPTO's figures, and its findings. It has no operators or lines for a verdict to name."""
    if not (trace.device == "npu" and trace.lanes_are_cores and (lanes := analyse(trace))):
        return [], []
    findings = [f"{finding.text} {finding.remedy}" for finding in find_findings(lanes)]
    return [describe_cores(lanes)], findings


def _time(time_ns: float) -> str:
    return format_us(time_ns / 1000)


def _main_cause(lanes: Swimlanes) -> Cause:
    causes_ns = total_by_cause_ns(lanes.stalls)
    return max(causes_ns, key=causes_ns.__getitem__)


def _bubbles(lanes: Swimlanes, *, tasks_are_short: bool) -> Finding | None:
    stalls = lanes.stalls
    causes_ns = total_by_cause_ns(stalls)
    idle_ns = sum(causes_ns.values())
    share = idle_ns / max(idle_ns + lanes.working_ns, 1)
    if share <= _IDLE_SHARE:
        return None
    cause = _main_cause(lanes)
    why, remedy = _CAUSES[cause]
    if cause is Cause.OTHER_LANE and tasks_are_short:
        remedy = "Shorten the chain of dependencies."
    cause_ns = causes_ns[cause]
    launched_ns = sum(bubble.unknown_ns for bubble in stalls if bubble.has_launch)
    if cause is Cause.UNKNOWN and launched_ns > cause_ns / 2:
        (why, remedy), cause_ns = _STALLED, launched_ns
    long_ns = [bubble.dur_ns for bubble in stalls if bubble.dur_ns > _LONG_GAP_NS]
    of_which = ""
    if sum(long_ns) > idle_ns / 2 and len(long_ns) < len(stalls):
        of_which = (
            f", and {_time(sum(long_ns))} of that in {plural(len(long_ns), 'gap')} of over "
            f"{_time(_LONG_GAP_NS)}"
        )
    subject = "The working cores are" if lanes.are_cores else "The device is"
    text = (
        f"{subject} idle {share:.0%} of the time: {_time(idle_ns)} in "
        f"{plural(len(stalls), 'bubble')}{of_which}. "
        f"For {cause_ns / idle_ns:.0%} of the idle time, {why}."
    )
    return Finding("bubbles", share, text, remedy)


def _copies(lanes: Swimlanes) -> Finding | None:
    def is_copy(event: Event) -> bool:
        # A core's tasks have no category, only the label that their author gave them.
        named = lanes.are_cores and re.search(r"copy|memcpy|\bdma", event.name, re.IGNORECASE)
        return event.kind is Kind.COPY or bool(named)

    work = lanes.work
    copies: list[Event] = []
    blocked_ns = 0
    for own in [use.work for use in lanes.lanes] if lanes.are_cores else [work]:
        if compute := [event for event in own if is_compute(event) and not is_copy(event)]:
            first_ns, last_ns = min(e.end_ns for e in compute), max(e.start_ns for e in compute)
            between = [e for e in own if is_copy(e) and first_ns <= e.start_ns <= last_ns]
            blocked_ns += exposed_ns(between, compute)
            copies += between
    share = blocked_ns / max(lanes.working_ns, 1)
    if share <= _COPY_SHARE:
        return None
    times_ns: Counter[str] = Counter()
    for event in copies:
        times_ns[event.name] += event.dur_ns
    text = (
        f"Copies between compute tasks hold them up for {_time(blocked_ns)}, {share:.0%} of the "
        f"busy time: {plural(len(copies), 'copy', 'copies')}, "
        f"mostly {times_ns.most_common(1)[0][0]}."
    )
    remedy = (
        "Keep the data on the device and in one layout, or copy from pinned memory with "
        "non_blocking=True on a stream of its own."
    )
    return Finding("copies", share, text, remedy)


def _busiest_family(lanes: Swimlanes) -> list[LaneUse]:
    """The cores of the type that works most."""
    families: dict[str, list[LaneUse]] = defaultdict(list)
    for use in lanes.lanes:
        families[use.lane.name.rstrip("0123456789_ ")].append(use)
    return max(families.values(), key=lambda family: sum(use.busy_ns for use in family))


def _scheduler_sets_pace(lanes: Swimlanes) -> bool:
    """Short tasks are ready and not started for most of the time. More of them would only queue."""
    work = lanes.work
    waits = [
        Event("wait", Kind.OTHER, event.lane, event.ready_ns, event.start_ns - event.ready_ns)
        for event in work
        if event.ready_ns is not None and event.ready_ns < event.start_ns
    ]
    are_short = sum(event.dur_ns for event in work) < _SHORT_TASK_NS * len(work)
    return are_short and length_ns(union(waits)) > _QUEUED_SHARE * lanes.end_to_end_ns


def _few_lanes(lanes: Swimlanes) -> Finding | None:
    """One busy stream can fill a GPU, so this is about cores. Each type is judged by itself."""
    if not lanes.are_cores or _scheduler_sets_pace(lanes):
        return None
    busiest = _busiest_family(lanes)
    for family in (busiest, lanes.lanes):
        any_ns = length_ns(union(event for use in family for event in use.work))
        at_once = sum(use.busy_ns for use in family) / max(any_ns, 1)
        # A kernel may rightly leave the other type of core alone, so the whole has more leeway.
        least = _BUSY_LANES_SHARE if family is busiest else _BUSY_LANES_SHARE / 2
        if any_ns and at_once < least * len(family):
            text = (
                f"Few lanes are busy: on average {at_once:.1f} of {len(family)} cores work at "
                f"once, and {sum(not use.work for use in family)} never do."
            )
            remedy = "Split the work into more tiles, and remove dependencies between them."
            return Finding("few_lanes", at_once / len(family), text, remedy)
    return None


def _small_batches(lanes: Swimlanes) -> Finding | None:
    """The cores drain after each batch, so small ones leave them idle whatever the tiles are."""
    batches: dict[object, list[Event]] = defaultdict(list)
    for event in lanes.work if lanes.are_cores else ():
        if event.args and labels.BATCH_ARG in event.args:
            batches[event.args[labels.BATCH_ARG]].append(event)
    if len(batches) < 2:
        return None
    between_ns = max(lanes.end_to_end_ns - sum(map(span_ns, batches.values())), 0)
    share = between_ns / max(lanes.end_to_end_ns, 1)
    most_tasks, cores = max(map(len, batches.values())), len(_busiest_family(lanes))
    if share <= _IDLE_SHARE and most_tasks >= _BUSY_LANES_SHARE * cores:
        return None
    text = (
        f"The tasks run in {len(batches)} batches, one after another, with at most "
        f"{plural(most_tasks, 'task')} for {cores} cores. The pauses between batches take "
        f"{_time(between_ns)}, {share:.0%} of the time."
    )
    remedy = "Raise stitch_function_max_num, so that more of a loop's iterations share a batch."
    return Finding("small_batches", share, text, remedy)


def _split_reduction(lanes: Swimlanes) -> Finding | None:
    work = lanes.work if lanes.are_cores else []
    split = [event for event in work if event.args and labels.SPLIT_REDUCTION_ARG in event.args]
    share = sum(event.dur_ns for event in split) / max(sum(event.dur_ns for event in work), 1)
    if share <= _SPLIT_SHARE:
        return None
    text = (
        f"A reduction is split along its axis, and merges the parts, in "
        f"{plural(len(split), 'task')} with {share:.0%} of the work."
    )
    remedy = "Let a tile span the whole reduced axis, if that fits, and tile the other axes."
    return Finding("split_reduction", share, text, remedy)


def _short_tasks(lanes: Swimlanes) -> Finding | None:
    work = lanes.work
    short = [event for event in work if event.dur_ns < _SHORT_TASK_NS]
    scheduling_ns = sum(
        min(bubble.dur_ns - bubble.other_lane_ns, MOST_SCHEDULING_NS)
        for bubble in lanes.stalls
        if bubble.before.dur_ns < _SHORT_TASK_NS
    )
    running_ns = sum(event.dur_ns for event in short)
    share = scheduling_ns / max(scheduling_ns + lanes.working_ns, 1)
    if (
        len(short) < _FEWEST_SHORT_TASKS
        or share <= _SCHEDULING_SHARE
        or scheduling_ns < running_ns / 2
    ):
        return None
    text = (
        f"Tasks are so short that scheduling dominates: {len(short)} of {len(work)} run for under "
        f"{_time(_SHORT_TASK_NS)} (median {_time(median(event.dur_ns for event in short))}). They "
        f"work for {_time(running_ns)} and take {_time(scheduling_ns)} to start."
    )
    remedy = (
        "Use larger tiles, or merge subgraphs."
        if lanes.are_cores
        else "Fuse them with torch.compile, batch more, or replay them from a graph."
    )
    return Finding("short_tasks", share, text, remedy)


def _communication(lanes: Swimlanes) -> Finding | None:
    """A device that only waits for its peers has no bubbles, and is not healthy either."""
    waiting_ns = lanes.overlap.exposed_communication_ns
    share = waiting_ns / max(lanes.working_ns, waiting_ns, 1)
    if share <= _COMMUNICATION_SHARE:
        return None
    text = (
        f"Communication that no compute hides takes {_time(waiting_ns)}, {share:.0%} of the time "
        "in which the device works."
    )
    remedy = "It includes waiting for peers: look for a slow rank, or overlap it with compute."
    return Finding("communication", share, text, remedy)
