"""merged_swimlane.json, from CANN's PyPTO ("Machine View") and from simpler ("Worker View").

Only the cube and vector cores count. The other views repeat the same tasks or show the scheduler,
and "Fake Core" holds tasks that never ran. A "HUB" only passes dependencies on.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict

from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Lane, Trace
from pytest_opprof.traces.readers.chrome_rows import Args, BadTrace
from pytest_opprof.traces.readers.collect import Collected
from pytest_opprof.traces.readers.pypto_program import Leaf, read_leaves

_VIEWS = ("Machine View", "Worker View")
_CORE = re.compile(r"AI[CV]_\d+")
_BLOCK_CORE = re.compile(r"(AI[CV])\w* \(core(\d+)\)")


def recognises(found: Collected) -> bool:
    names = found.process_names.values()
    return any(name in (*_VIEWS, "AICPU View") for name in names) or bool(_block_cores(found))


def _block_cores(found: Collected) -> dict[int, Lane]:
    """simpler's other layout has a process for each block, and no categories."""
    return {
        found.lane(place): Lane("Machine View", f"{core[1]}_{core[2]}", on_device=True)
        for place, name in found.thread_names.items()
        if re.fullmatch(r"block\d+", found.process_names.get(place[0], ""))
        if (core := _BLOCK_CORE.fullmatch(name))
    }


def finish(found: Collected) -> Trace:
    found.require_closed()
    lanes: dict[Lane, int] = {}
    cores: dict[int, int] = {}
    views = sorted(pid for pid, name in found.process_names.items() if name in _VIEWS)
    # Idle cores are listed too, and two threads of one name are one core.
    for (pid, tid), name in found.thread_names.items():
        if pid in views and _CORE.fullmatch(name):
            process = found.process_names[pid] + (f" {pid}" if views[1:] else "")
            lane = Lane(process, name, on_device=True)
            cores[found.lane((pid, tid))] = lanes.setdefault(lane, len(lanes))
    tasks = [(event, args) for event, args in found.tasks if event.lane in cores]
    if blocks := _block_cores(found):
        cores = {index: lanes.setdefault(lane, len(lanes)) for index, lane in blocks.items()}
        tasks = [(event, Args()) for event in found.trace.events if event.lane in cores]
    places = list(found.places)
    for event in found.trace.events if blocks else (task for task, _ in found.tasks):
        pid, _ = place = places[event.lane]
        in_another_view = not blocks and pid in found.process_names and pid not in views
        if place not in found.thread_names and not in_another_view:
            raise BadTrace(f"the task {event.name!r} is on no named core; export it again")
    if damage := found.damage(lambda lane, _: lane in cores):
        raise BadTrace(f"{damage}; export it again")
    if not tasks:
        raise BadTrace("it has no task on an AIC or AIV core; use the run's merged_swimlane.json")
    _note_readiness(found, [event for event, _ in tasks])
    _note_batches(tasks)
    has_leaves = any(_leaf_hash(args) for _, args in tasks)
    leaves = read_leaves(found.path, found.trace.notes) if found.path and has_leaves else {}
    for event, args in tasks:
        event.kind, event.lane, event.args = Kind.KERNEL, cores[event.lane], {"task": event.name}
        if isinstance(args.batch, int):
            event.args[labels.BATCH_ARG] = args.batch
        if (leaf := leaves.get(_leaf_hash(args))) and leaf.splits_reduction:
            event.args[labels.SPLIT_REDUCTION_ARG] = True
        event.name = _group_name(event.name, args, leaf)
        if isinstance(args.kernel_us, int | float) and 0 < args.kernel_us * 1000 < event.dur_ns:
            # The slice begins with the core's set-up, which is scheduling and not work.
            setup_ns = event.dur_ns - round(args.kernel_us * 1000)
            event.start_ns, event.dur_ns = event.start_ns + setup_ns, event.dur_ns - setup_ns
    events = [event for event, _ in tasks]
    return Trace(list(lanes), events, [], "npu", "Ascend", found.trace.notes, lanes_are_cores=True)


def _leaf_hash(args: Args) -> str:
    return found[1] if (found := re.search(r"leafHash:\s*(\w+)", str(args.hint))) else ""


def _group_name(name: str, args: Args, leaf: Leaf | None) -> str:
    """A task's own name is unique, so tasks go by their label or their compiled function."""
    if isinstance(args.color, str) and args.color:
        return args.color
    if leaf:
        return leaf.name
    if leaf_hash := _leaf_hash(args):
        return f"leaf {leaf_hash}"
    if label := re.fullmatch(r"[\d-]+\((.+)\)", name):
        return label[1]
    return re.sub(r"(\((r\d+)?t\d+\)|#\d+)$", "", name)


def _note_readiness(found: Collected, tasks: list[Event]) -> None:
    by_lane: dict[int, list[Event]] = defaultdict(list)
    for task in sorted(tasks, key=lambda event: event.start_ns):
        by_lane[task.lane].append(task)
    starts_ns = {lane: [task.start_ns for task in own] for lane, own in by_lane.items()}
    flows = found.flows()
    if flows:  # a task that no arrow reaches was ready from the start
        first_ns = min(task.start_ns for task in tasks)
        for task in tasks:
            task.ready_ns = first_ns
    hubs = {found.lane(at) for at, name in found.thread_names.items() if name.startswith("HUB")}
    for start, end in flows:
        if end.lane in by_lane and (start.lane in by_lane or start.lane in hubs):
            done_ns = start.at_ns
            if start.lane in by_lane:
                # An arrow leaves at its producer's very end, where the next task may begin.
                index = max(0, bisect_left(starts_ns[start.lane], start.at_ns) - 1)
                done_ns = by_lane[start.lane][index].end_ns
            consumer = by_lane[end.lane][max(0, bisect_right(starts_ns[end.lane], end[1]) - 1)]
            consumer.ready_ns = max(consumer.ready_ns or 0, done_ns)


def _note_batches(tasks: list[tuple[Event, Args]]) -> None:
    """No arrow shows that a task also waits for its batch to begin."""
    batches: dict[int, list[Event]] = defaultdict(list)
    for event, args in tasks:
        if isinstance(args.batch, int):
            batches[args.batch].append(event)
    for batch in batches.values():
        begins_ns = min(event.start_ns for event in batch)
        for event in batch:
            event.ready_ns = max(event.ready_ns or 0, begins_ns)
