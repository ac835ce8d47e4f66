"""Finds the line and the module behind each operator.

`with_stack` gives only a function's first line. So one step runs under a dispatch mode, which sees
the Python stack and leaves a numbered mark inside each operator's range in a profile of its own.
"""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.profiler import record_function

from pytest_opprof.record import dynamo
from pytest_opprof.record.explain.code import Owner, UserCode
from pytest_opprof.record.private import TorchDispatchMode, visible_custom_ops
from pytest_opprof.record.profiler.events import read_profile
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.profiler.quiet import quiet_profiler_logs
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.trace import labels
from pytest_opprof.trace.sites import Marked, Place, Site

__tracebackhide__ = True

_MODULE_METHODS = ("forward", "_call_impl")


def find_sites(stepper: Stepper, guard: ProfilerGuard, code: UserCode) -> Steps[Marked | None]:
    marker = _Marker(code)
    starts = guard.starts
    stepper.prepare()
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    )
    running = ExitStack()

    def stop() -> None:
        guard.give_way = None
        with guard.ours(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            running.close()

    with quiet_profiler_logs(), visible_custom_ops():
        try:
            with guard.ours(), warnings.catch_warnings(), dynamo.compiler_left_unimported():
                warnings.simplefilter("ignore")
                running.enter_context(profile)
            guard.give_way = stop
            running.enter_context(record_function(labels.STEP))
            with dynamo.eager_for_now(), marker:
                yield from stepper.run()
        finally:
            stop()
    return Marked(read_profile(profile), list(marker.sites)) if guard.starts == starts else None


class _Marker(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles under this mode, and skipping would import the compiler

    def __init__(self, code: UserCode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sites: dict[Site, int] = {}
        self._code = code
        self._places: dict[tuple[str, int], Place] = {}
        # By id. The module is held too, so that its id stays its own.
        self._paths: dict[int, tuple[torch.nn.Module, dict[int, str]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", "") != "profiler":
            number = self.sites.setdefault(self._site(sys._getframe(1)), len(self.sites))
            with record_function(f"{labels.SITE}{number}"):
                pass
        return func(*args, **kwargs or {})

    def _site(self, frame: FrameType | None) -> Site:
        lines: dict[Owner, tuple[str, int]] = {}
        modules = []
        while frame is not None:
            filename = frame.f_code.co_filename
            owner = self._code.owner(filename)
            if owner is Owner.HARNESS:
                break
            lines.setdefault(owner, (filename, frame.f_lineno))
            if frame.f_code.co_name in _MODULE_METHODS:
                module = frame.f_locals.get("self")
                modules += [module] if isinstance(module, torch.nn.Module) else []
            frame = frame.f_back
        place = Place("", "")
        if line := lines.get(Owner.USER) or lines.get(Owner.LIBRARY):
            place = self._places.get(line) or self._places.setdefault(line, self._code.place(*line))
        return Site(*place, self._path(modules) if modules else "")

    def _path(self, modules: list[torch.nn.Module]) -> str:
        """The innermost module's name within the outermost one that holds it."""
        for root in reversed(modules):
            if id(root) not in self._paths:
                self._paths[id(root)] = root, dict(_folded_paths(root))
            if path := self._paths[id(root)][1].get(id(modules[0])):
                return path.encode(errors="replace").decode()
        return type(modules[0]).__name__


def _folded_paths(root: torch.nn.Module) -> Iterator[tuple[int, str]]:
    """Repeated layers, which are numbered siblings of one type, all go by "*"."""
    seen = {id(root)}
    pending = deque([(root, "")])
    while pending:
        parent, prefix = pending.popleft()
        children = list(parent.named_children())
        repeated = len(children) > 1 and len({type(child) for _, child in children}) == 1
        for name, child in children:
            if id(child) not in seen:
                seen.add(id(child))
                path = prefix + ("*" if repeated and name.isdecimal() else name)
                pending.append((child, f"{path}."))
                yield id(child), path
