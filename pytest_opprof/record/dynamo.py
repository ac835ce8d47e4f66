"""What torch.compile did, from Dynamo's private records."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from pytest_opprof.record.plan import Recording
from pytest_opprof.record.steady import manual_gc
from pytest_opprof.trace import labels
from pytest_opprof.trace.model import Trace


def preload() -> None:
    """Does the second of importing that the first optimizer or compiled function would do."""
    # If it fails here, it fails again in the test that needs it, with a proper report.
    with manual_gc(), suppress(Exception):
        importlib.import_module("torch._dynamo")


def _utils() -> Any:
    return sys.modules.get("torch._dynamo.utils")


def compiler_in_use() -> bool:
    """Whether anything in this process has been given to torch.compile."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return frames_compiled() > 0 or any(backends.values())


def frames_compiled() -> int:
    """How many times Dynamo has set out to compile a frame in this process."""
    utils = _utils()
    return 0 if utils is None else int(utils.counters.get("frames", {}).get("total", 0))


def abandoned_frames(count: int) -> list[str]:
    """Notes on those of the last `count` frames that Dynamo left to run eagerly."""
    recent = _utils().get_compilation_metrics()[-count:] if count > 0 else []
    return [
        f"torch.compile gave up on {frame.co_name} ({Path(frame.co_filename).name}:"
        f"{frame.co_firstlineno}) and runs it eagerly: {_summary(frame.fail_reason)}"
        for frame in recent
        if frame.fail_reason and frame.co_filename
    ]


class RecompileWatch:
    """Notes in a recording the steps by which something was compiled again, and why."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._frames: int | None = None

    def check(self, steps_done: int) -> None:
        if not steps_done:  # the first step is expected to compile
            return
        frames = frames_compiled()
        if self._frames is not None and frames > self._frames:
            self._recording.compiled_at.append(steps_done)
            reasons = self._recording.recompile_reasons
            reasons += _recompile_reasons(frames - self._frames)[: 3 - len(reasons)]
        self._frames = frames


def _recompile_reasons(count: int) -> list[str]:
    """The guards whose failure caused the last `count` compilations, where torch says."""
    reasons = []
    for frame in _utils().get_compilation_metrics()[-count:]:
        why = (
            (getattr(frame, "recompile_reason", None) or "").partition("\n")[0].partition("  #")[0]
        )
        place = f"{frame.co_name} ({Path(frame.co_filename or '').name}:{frame.co_firstlineno})"
        reasons.append(f"{place}: {re.sub(r'^[0-9/]+: ', '', why)[:200].strip()}" if why else place)
    return reasons


def eager_for_now() -> AbstractContextManager[object]:
    """A compiled function that is called under a dispatch mode would stay eager for good."""
    if _utils() is None:  # nothing is compiled, and asking would import the compiler
        return nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


@contextmanager
def compiler_left_unimported() -> Iterator[None]:
    """A starting profiler imports the compiler, which takes over a second, to read one setting.

    That setting is about compiled CUDA graphs, and there are none before the import.
    """
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    lazy -= hidden
    try:
        yield
    finally:
        lazy |= hidden


def ran_compiled(trace: Trace) -> bool:
    return any(event.name.startswith(labels.COMPILED_REGION) for event in trace.events)


def ran_eagerly_past_limit(trace: Trace) -> bool:
    """Whether a compiled function fell back on eager code, having been recompiled too often."""
    utils = _utils()
    refusals = utils.counters.get("unimplemented", ()) if utils else ()
    return (
        any(re.search(r"(recompile|cache.size).limit", reason) for reason in refusals)
        and any(event.name == "TorchDynamo Cache Lookup" for event in trace.events)
        and not ran_compiled(trace)
    )


def mark_graph_breaks(trace: Trace) -> None:
    """Writes the reason on each compiled region that is known to end in a graph break.

    Going by the regions that ran, and not by Dynamo's counters, gives the same answer whichever
    test compiled the function first.
    """
    regions = [event for event in trace.events if event.name.startswith(labels.COMPILED_REGION)]
    if not regions or (utils := _utils()) is None:
        return
    frames = {str(frame.compile_id): frame for frame in utils.get_compilation_metrics()}
    for region in regions:
        if (frame := frames.get(region.name.rpartition(" ")[2])) is None:
            continue
        for found in reversed(utils.graph_break_reasons):
            stack = found.user_stack
            if not stack or (stack[0].filename, stack[0].name) != (
                frame.co_filename,
                frame.co_name,
            ):
                continue
            reason = _summary(found.reason)
            # A branch on a tensor breaks without a restart, so only what follows gives it away.
            resumed = f"resume_in_{frame.co_name.rpartition('resume_in_')[2].split('_at_')[0]}"
            if any(_summary(text) == reason for text in frame.restart_reasons or ()) or any(
                region.start_ns < inner.start_ns < region.end_ns
                and (later := frames.get(inner.name.rpartition(" ")[2])) is not None
                and (later.co_name or "").endswith(f"{resumed}_at_{stack[0].lineno}")
                for inner in regions
            ):
                place = f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"
                region.args = {labels.GRAPH_BREAK_ARG: f"{reason} at {place}"}
                break


def _summary(reason: str) -> str:
    if reason.startswith("generic_jump"):
        return "a branch on a tensor's value"
    # An older torch spells out the path of its own file.
    reason = re.sub(r" in file \S+", "", reason).strip("'")
    explanation = re.search(r"Explanation: (.*)", reason)
    title = reason.strip().partition("\n")[0]
    return (f"{title}: {explanation[1]}" if explanation else title)[:200].rstrip(". ")
