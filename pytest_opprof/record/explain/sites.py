"""Finds the line and the module behind each operator.

`with_stack` gives only a function's first line. So one step runs under a dispatch mode, which sees
the Python stack and leaves a numbered mark inside each operator's range in a profile of its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FrameType

import torch
from torch.profiler import record_function

from pytest_opprof.record import dynamo
from pytest_opprof.record.explain.code import Owner, UserCode
from pytest_opprof.record.private import OperatorWatch
from pytest_opprof.record.profiler.guard import ProfilerGuard
from pytest_opprof.record.profiler.host import HostProfile
from pytest_opprof.record.profiler.quiet import quiet_profiler_logs
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.trace import labels
from pytest_opprof.trace.sites import Marked, Place, Site

__tracebackhide__ = True

_MODULE_METHODS = ("forward", "_call_impl")


def find_sites(
    stepper: Stepper, steps: int, guard: ProfilerGuard, code: UserCode
) -> Steps[Marked | None]:
    marker = _Marker(code)
    with quiet_profiler_logs(), HostProfile(guard) as profile:
        for _ in range(steps):
            stepper.prepare()
            with record_function(labels.STEP), dynamo.eager_for_now(), marker:
                yield from stepper.run()
    trace = profile.read()
    return Marked(trace, list(marker.sites)) if trace else None


class _Marker(OperatorWatch):
    def __init__(self, code: UserCode) -> None:
        super().__init__()
        self.sites: dict[Site, int] = {}
        self._code = code
        self._places: dict[tuple[str, int], Place] = {}
        # By id. The module is held too, so that its id stays its own.
        self._paths: dict[int, tuple[torch.nn.Module, dict[int, str]]] = {}

    def before_operator(self, caller: FrameType | None) -> None:
        number = self.sites.setdefault(self._site(caller), len(self.sites))
        with record_function(f"{labels.SITE}{number}"):
            pass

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
