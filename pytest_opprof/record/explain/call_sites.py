"""Finds the line, the module and the deciding arguments behind each operator.

`with_stack` gives only a function's first line. So one step runs under a dispatch mode, which sees
the Python stack and leaves a numbered mark inside each operator's range in a profile of its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.profiler import record_function

from pytest_opprof.record.explain.user_code import Owner, UserCode, function_name
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.checkpoints import is_checkpoint
from pytest_opprof.record.torch_private.dispatch import OperatorWatch, argument_names, leave_mark
from pytest_opprof.record.torch_private.dynamo import eager_for_now, is_compile_wrapper
from pytest_opprof.record.torch_private.host_profile import HostProfile
from pytest_opprof.record.torch_private.profiler import ProfilerGuard, quiet_profiler_logs
from pytest_opprof.traces import labels
from pytest_opprof.traces.sites import Call, Marked, Site

__tracebackhide__ = True

_LONGEST_LIST = 5  # a stride or a padding; a longer list is data


def describe_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[str, str], ...]:
    """One that is left out has its default, or is None or False, or a plain tensor's layout."""
    described = []
    given = dict(zip(argument_names(operator), args, strict=False)) | dict(kwargs)
    for name, value in given.items():
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            described += _tensor(name, value, is_convolution="convolution" in str(operator))
        elif value is True or type(value) in (int, str) or _is_sizes(value):
            described.append((name, str(value)))
    return tuple(described)


def _tensor(name: str, tensor: torch.Tensor, *, is_convolution: bool) -> list[tuple[str, str]]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return []
    described = []
    if is_convolution and name == "weight":
        described.append(("kernel", "x".join(map(str, tensor.shape[2:]))))
    if "mask" in name or "bias" in name:
        described.append(("a mask" if "mask" in name or "attn" in name else "a bias", ""))
    if not tensor.is_contiguous():
        described.append((f"{'input' if name == 'self' else name}'s layout", _layout(tensor)))
    return described


def _layout(tensor: torch.Tensor) -> str:
    formats = (torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats):
        return "channels_last"
    if 0 in (strides := tensor.stride()):
        return "expanded"
    return "transposed" if strides[-1] != 1 and 1 in strides else "strided"


def _is_sizes(value: object) -> bool:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _LONGEST_LIST:
        return False
    return all(type(one) is int for one in value)


_MODULE_METHODS = ("forward", "_call_impl")


def find_sites(
    stepper: Stepper, steps: int, guard: ProfilerGuard, code: UserCode, *, no_data: bool
) -> Steps[Marked | None]:
    marker = _Marker(code)
    marker.hides_inner = no_data
    with quiet_profiler_logs(), HostProfile(guard) as profile:
        for _ in range(steps):
            stepper.prepare()
            with record_function(labels.STEP), eager_for_now(), marker:
                yield from stepper.run()
    trace = profile.read()
    return (
        Marked(trace, list(marker.sites), sorted(marker.checkpoints), marker.files)
        if trace
        else None
    )


class _Marker(OperatorWatch):
    def __init__(self, code: UserCode) -> None:
        super().__init__()
        self.sites: dict[Site, int] = {}
        self.checkpoints: set[str] = set()
        self._code = code
        self._calls: dict[tuple[CodeType, int], Call] = {}
        # By id. The module is held too, so that its id stays its own.
        self._paths: dict[int, tuple[torch.nn.Module, dict[int, str]]] = {}

    @property
    def files(self) -> set[str]:
        return {code.co_filename for code, _ in self._calls}

    def before_operator(self, caller: FrameType | None, func: Any, args: Any, kwargs: Any) -> None:
        site = self._site(caller)._replace(arguments=describe_arguments(func, args, kwargs))
        label = f"{labels.SITE}{self.sites.setdefault(site, len(self.sites))}"
        if self.hides_inner:
            leave_mark(label)
        else:
            with record_function(label):
                pass

    def _site(self, frame: FrameType | None) -> Site:
        calls: list[tuple[Owner, Call]] = []  # innermost first
        modules, compiled, checkpointed = [], False, False
        while frame is not None:
            code = frame.f_code
            if (owner := self._code.owner(code.co_filename)) is Owner.HARNESS:
                break
            if owner in (Owner.USER, Owner.LIBRARY):
                if (call := self._calls.get((code, frame.f_lineno))) is None:
                    place = self._code.place(code.co_filename, frame.f_lineno)
                    call = self._calls[code, frame.f_lineno] = Call(function_name(code), *place)
                if checkpointed:
                    self.checkpoints.add(f"{call.function} at {call.source}")
                    checkpointed = False
                # A comprehension has a frame of its own only up to Python 3.11.
                if not calls or calls[-1][1].function != call.function:
                    calls.append((owner, call))
            compiled = compiled or is_compile_wrapper(code)
            checkpointed = checkpointed or is_checkpoint(code)
            if code.co_name in _MODULE_METHODS:
                module = frame.f_locals.get("self")
                modules += [module] if isinstance(module, torch.nn.Module) else []
            frame = frame.f_back
        own = next((call for owner, call in calls if owner is Owner.USER), None)
        _, source, text = own or (calls[0][1] if calls else Call("", "", ""))
        path = tuple(call for _, call in reversed(calls))
        in_library = bool(calls) and calls[0][0] is Owner.LIBRARY
        module_path = self._path(modules) if modules else ""
        return Site(source, text, module_path, path, in_library, compiled=compiled)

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
                if name == "_orig_mod":  # torch.compile's wrapper, which the user did not name
                    pending.append((child, prefix))
                    yield id(child), prefix.removesuffix(".")
                    continue
                path = prefix + ("*" if repeated and name.isdecimal() else name)
                pending.append((child, f"{path}."))
                yield id(child), path
