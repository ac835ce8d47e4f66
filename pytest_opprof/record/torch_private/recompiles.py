"""What Dynamo knows of the compiled regions that ran: their graphs, breaks and recompiles.

Going by the regions that ran, and not by Dynamo's counters, gives the same answer whichever test
compiled the function first, and whether or not a cache was hit.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pytest_opprof.record.recording import Recording
from pytest_opprof.record.torch_private.dynamo import (
    FrameWatch,
    compiled_regions,
    describe_frame,
    dynamo_utils,
    records_by_id,
    summarise_reason,
)
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Trace

_MOST_REASONS = 3
# A guard's comment, as in "n == 3  # if n > 2:  # src/model.py:41 in forward".
_GUARD_PLACE = re.compile(r"  # ([^#]+):(\d+) in \S+")


class RecompileWatch:
    """Notes in a recording the steps by which something was compiled again, and why."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._frames: FrameWatch | None = None

    def check(self, steps_done: int) -> None:
        if not steps_done:  # the first step is expected to compile
            return
        if self._frames is None:
            self._frames = FrameWatch()
        elif self._frames.look():
            self._recording.compiled.at_steps.append(steps_done)
            reasons = self._recording.compiled.recompile_reasons
            reasons += map(describe_recompile, self._frames.latest)
            del reasons[_MOST_REASONS:]


def describe_recompile(frame: Any) -> str:
    """The guard that failed and the line that needed it, where torch says."""
    line = (getattr(frame, "recompile_reason", None) or "").partition("\n")[0]
    guard = re.sub(r"^[0-9/]+: ", "", line.partition("  #")[0])[:200].strip()
    if not guard:
        return describe_frame(frame)
    place = _GUARD_PLACE.search(line)
    needed = f" no longer holds at {Path(place[1]).name}:{place[2]}" if place else ""
    if place and Path(frame.co_filename).parent.name == "_dynamo":  # it wraps callable objects
        return guard + needed
    return f"{describe_frame(frame)}: {guard}{needed}"


def ran_compiled(trace: Trace) -> bool:
    return bool(compiled_regions(trace))


def ran_eagerly_past_limit(trace: Trace) -> bool:
    """Whether a compiled function fell back on eager code, having been recompiled too often."""
    utils = dynamo_utils()
    refusals = utils.counters.get("unimplemented", ()) if utils else ()
    return (
        any(re.search(r"(recompile|cache.size).limit", reason) for reason in refusals)
        and any(event.name == "TorchDynamo Cache Lookup" for event in trace.events)
        and not ran_compiled(trace)
    )


def mark_regions(trace: Trace) -> None:
    if not (regions := compiled_regions(trace)):
        return
    frames = {key: found[0] for key, found in records_by_id().items()}
    for region in regions:
        if (frame := frames.get(labels.compile_id(region.name))) is None:
            continue
        region.args = {
            labels.NODES_ARG: _count_nodes(frame),
            labels.GUARDS_ARG: frame.guard_count or 0,
        }
        if reason := _break_reason(region, regions, frames):
            region.args[labels.GRAPH_BREAK_ARG] = reason


def _count_nodes(frame: Any) -> int:
    """Only those that hold a tensor, where torch says which.

    The others do arithmetic on sizes. They appear once a function has met a second shape, which
    may have been in another test.
    """
    if not frame.graph_op_count:  # such a frame only runs Python between two breaks
        return 0
    shapes = getattr(frame, "graph_node_shapes", None)  # as in "{'x': [4, 8], 'sum_1': []}"
    return int((shapes or "").count("': [") or frame.graph_node_count)


def _break_reason(region: Event, regions: list[Event], frames: dict[str, Any]) -> str | None:
    frame = frames[labels.compile_id(region.name)]
    for found in reversed(dynamo_utils().graph_break_reasons):
        stack = found.user_stack
        if not stack or (stack[0].filename, stack[0].name) != (frame.co_filename, frame.co_name):
            continue
        reason = summarise_reason(found.reason)
        # A branch on a tensor breaks without a restart, so only what follows gives it away.
        resumed = f"resume_in_{frame.co_name.rpartition('resume_in_')[2].split('_at_')[0]}"
        if any(summarise_reason(text) == reason for text in frame.restart_reasons or ()) or any(
            region.start_ns < inner.start_ns < region.end_ns
            and (later := frames.get(labels.compile_id(inner.name))) is not None
            and later.co_name.endswith(f"{resumed}_at_{stack[0].lineno}")
            for inner in regions
        ):
            return f"{reason} at {Path(stack[-1].filename).name}:{stack[-1].lineno}"
    return None
