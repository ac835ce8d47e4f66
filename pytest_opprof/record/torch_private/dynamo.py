"""Dynamo's state and its records. A frame is a function, or its rest after a graph break."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from pytest_opprof.model.timing import CompileTime
from pytest_opprof.record.process_state import manual_gc
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Trace

_MOST_RECORDS = 1024  # of about 30 kB each; torch keeps 64, which one model can exceed


def dynamo_utils() -> Any:
    """None until something has imported the compiler."""
    return sys.modules.get("torch._dynamo.utils")


def keep_records() -> None:
    """So that a function which an earlier test compiled is still known."""
    if (utils := dynamo_utils()) and utils._compilation_metrics.maxlen < _MOST_RECORDS:
        utils.set_compilation_metrics_limit(_MOST_RECORDS)


def records() -> list[Any]:
    """Oldest first. A backward graph has its own, with its frame's id and no function's name."""
    utils = dynamo_utils()
    return [] if utils is None else list(utils.get_compilation_metrics())


def frames_compiled() -> int:
    """How many times Dynamo has set out to compile a frame in this process."""
    utils = dynamo_utils()
    return 0 if utils is None else int(utils.counters.get("frames", {}).get("total", 0))


class FrameWatch:
    """Dynamo's counter misses `fullgraph=True`, and its records miss the frames that it skips."""

    def __init__(self) -> None:
        #: The records of the frames that were compiled by the last look.
        self.latest: list[Any] = []
        self._total = frames_compiled()
        self._last = self._last_record()

    def look(self) -> bool:
        """Whether Dynamo has compiled a frame since the last look."""
        total, last = frames_compiled(), self._last_record()
        newest_first = reversed(records() if last is not self._last else [])
        newer = takewhile(lambda record: record is not self._last, newest_first)
        self.latest = [record for record in newer if record.co_name][::-1]
        compiled, self._total, self._last = total > self._total, total, last
        return compiled or bool(self.latest)

    @staticmethod
    def _last_record() -> Any:
        kept = (utils := dynamo_utils()) and utils._compilation_metrics
        return kept[-1] if kept else None


def records_by_id() -> dict[str, list[Any]]:
    """Each frame's record, then its backward graph's. After a reset, ids are given out again."""
    found: dict[str, list[Any]] = {}
    for record in records():
        if record.co_name:
            found[str(record.compile_id)] = [record]
        else:
            found.get(str(record.compile_id), []).append(record)
    return found


def compiled_regions(trace: Trace) -> list[Event]:
    return [event for event in trace.events if event.name.startswith(labels.COMPILED_REGION)]


def records_that_ran(traces: Iterable[Trace]) -> list[Any]:
    ids = {labels.compile_id(event.name) for trace in traces for event in compiled_regions(trace)}
    return [record for key, found in records_by_id().items() if key in ids for record in found]


def describe_frame(frame: Any) -> str:
    return f"{frame.co_name} ({Path(frame.co_filename or '').name}:{frame.co_firstlineno})"


def abandoned_frames(frames: Iterable[Any]) -> list[str]:
    """Notes on those that Dynamo left to run eagerly."""
    return [
        f"torch.compile gave up on {describe_frame(frame)} and runs it eagerly: "
        + summarise_reason(frame.fail_reason)
        for frame in frames
        if frame.fail_reason and frame.co_filename
    ]


def summarise_reason(reason: str) -> str:
    if reason.startswith("generic_jump"):
        return "a branch on a tensor's value"
    # An older torch spells out the path of its own file.
    reason = re.sub(r" in file \S+", "", reason).strip("'")
    explanation = re.search(r"Explanation: (.*)", reason)
    title = reason.strip().partition("\n")[0]
    return (f"{title}: {explanation[1]}" if explanation else title)[:200].rstrip(". ")


def preload() -> None:
    """Does the second of importing that the first optimizer or compiled function would do."""
    # If it fails here, it fails again in the test that needs it, with a proper report.
    with manual_gc(), suppress(Exception):
        importlib.import_module("torch._dynamo")


@contextmanager
def backward_compiled_afresh() -> Iterator[None]:
    """AOTAutograd's cache knows a custom operator by name, and would serve an older backward."""
    config = importlib.import_module("torch._functorch.config")
    before = config.enable_autograd_cache
    config.enable_autograd_cache = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        config.enable_autograd_cache = before  # type: ignore[attr-defined]


def compiler_in_use() -> bool:
    """Whether anything in this process has been given to torch.compile."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return frames_compiled() > 0 or any(backends.values())


def is_being_compiled() -> bool:
    """Whether Dynamo is tracing the caller, and not running it."""
    return torch.compiler.is_dynamo_compiling()


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is the function that torch.compile returns."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.")


def eager_for_now() -> AbstractContextManager[object]:
    """A compiled function that is called under a dispatch mode would stay eager for good."""
    if dynamo_utils() is None:  # nothing is compiled, and asking would import the compiler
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


_CACHES = ("inductor_fx_local", "inductor_fx_remote", "aotautograd_local", "aotautograd_remote")


class CompileClock:
    """Made before a measurement's first step."""

    def __init__(self) -> None:
        self._earlier = {id(record): record for record in records()}

    def read(self, cycles: Sequence[Trace]) -> CompileTime | None:
        """Of what was compiled since, and of the code that ran, whenever that was compiled."""
        if not (ran := {id(record): record for record in records_that_ran(cycles)}):
            return None
        since = {id(record): record for record in records() if id(record) not in self._earlier}
        return add_up(list((ran | since).values()))


def add_up(compilations: Sequence[Any]) -> CompileTime | None:
    def total(*fields: str) -> int:
        return sum(
            getattr(compilation, field, None) or 0
            for compilation in compilations
            for field in fields
        )

    # Each of torch's times includes the next. A backward graph is compiled later, without Dynamo.
    backward_us = total("backward_cumulative_compile_time_us")
    whole_us = total("dynamo_cumulative_compile_time_us") + backward_us
    backend_us = min(whole_us, total("aot_autograd_cumulative_compile_time_us") + backward_us)
    inductor_us = min(backend_us, total("inductor_cumulative_compile_time_us"))
    if not whole_us:
        return None
    # On a GPU, kernels are tuned and graphs are captured only when they first run.
    late_us = total("runtime_triton_autotune_time_us", "runtime_cudagraphify_time_us")
    hits = total(*(f"{cache}_cache_hit_count" for cache in _CACHES))
    misses = total("inductor_fx_local_cache_miss_count")
    caches = "partly warm" if hits and misses else "warm" if hits else "cold" if misses else None
    return CompileTime(
        whole_us - backend_us, backend_us - inductor_us, inductor_us + late_us, caches
    )
