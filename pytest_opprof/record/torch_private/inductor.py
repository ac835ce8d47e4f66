"""Inductor's caches, its generated kernels, and the lines behind them."""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

import torch

from pytest_opprof.record.plan import CACHE_VARIABLE, USUAL_CACHE_VARIABLE
from pytest_opprof.record.torch_private.dynamo import records, records_that_ran
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.sites import GraphLines

if TYPE_CHECKING:
    from pytest_opprof.record.explain.user_code import UserCode


def find_usual_cache() -> str:
    return str(importlib.import_module("torch._inductor.runtime.runtime_utils").cache_dir())


def ready_inductor() -> None:
    """Inductor's first use imports it and tries out the C++ compiler, whatever it is to compile.

    That takes far longer than a small model does, unless the usual cache has the trial programs.
    """
    if (usual := os.environ.pop(USUAL_CACHE_VARIABLE, None)) is None:
        return
    empty, os.environ[CACHE_VARIABLE] = os.environ[CACHE_VARIABLE], usual
    try:
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()
    finally:
        os.environ[CACHE_VARIABLE] = empty


class VisibleKernels(ExitStack):
    """Gives a range in the profile to generated code that has none.

    Inductor's own switch for that changes the C++, which would mean compiling again and timing
    other code. Its Python wrapper calls each CPU kernel by a global name, so we wrap those names
    instead, and only while a profile is taken.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def wrap_new(self) -> None:
        """Due before each step, since the last one may have compiled."""
        for owner, attribute, label in (*self._cpu_kernels(), *self._packaged_models()):
            self.callback(setattr, owner, attribute, vars(owner)[attribute])
            setattr(owner, attribute, _in_range(label, getattr(owner, attribute)))

    def _cpu_kernels(self) -> Iterator[tuple[object, str, str]]:
        cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
        for module in self._unseen(getattr(cache, "modules", ())):
            for name, value in vars(module).items():
                if name.startswith(labels.CPU_KERNEL) and isinstance(value, BuiltinFunctionType):
                    yield module, name, name

    def _packaged_models(self) -> Iterator[tuple[object, str, str]]:
        """Every way of loading what AOTInductor built ends in one of these classes."""
        members = vars(torch._C._aoti).values() if hasattr(torch._C, "_aoti") else ()
        for runner in self._unseen([member for member in members if isinstance(member, type)]):
            for method in vars(runner).keys() & {"run", "boxed_run"}:
                yield runner, method, labels.PACKAGED_MODEL

    def _unseen(self, owners: Any) -> set[object]:
        fresh = set(owners) - self._seen
        self._seen |= fresh
        return fresh


def _in_range(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for tensor in args if isinstance(tensor, torch.Tensor)]
        # Unlike record_function, this makes an operator's range, with the tensors' shapes.
        with torch._C._profiler._RecordFunctionFast(label, tensors):
            return function(*args, **kwargs)

    return call


def mark_graphs(trace: Trace) -> None:
    """Says that these graphs' kernels are all in the trace, which is not so in another tool's."""
    for event in trace.events:
        if event.name.startswith(labels.INDUCTOR_GRAPH):
            event.args = {labels.COMPILER_ARG: "Inductor"}


_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(.*)')


def can_track_lines() -> bool:
    return any(hasattr(record, "inductor_provenance") for record in records()[:1])


def read_provenance(cycles: Sequence[Trace], code: UserCode) -> list[GraphLines]:
    return [
        GraphLines(str(record.compile_id), kernels)
        for record in records_that_ran(cycles)
        for text in sorted(getattr(record, "inductor_provenance", None) or ())
        if (kernels := parse_provenance(text, code))
    ]


def parse_provenance(text: str, code: UserCode) -> list[tuple[str, set[str]]] | None:
    """None if the lines have moved, since a cached graph keeps those that it was compiled from."""
    kernels = []
    for key, stacks in json.loads(text).items():  # as in "cpp_fused_add_0:2", in running order
        sources = set()
        for stack in stacks:
            frames = [one for one in _FRAME.findall(stack) if code.can_be_blamed(one[0])]
            for filename, line, was in frames[-1:]:
                place = code.place(filename, int(line))
                if not (place.code and was.strip().startswith(place.code)):
                    return None
                sources.add(place.source)
        kernels.append((key.partition(":")[0], sources))
    return kernels
