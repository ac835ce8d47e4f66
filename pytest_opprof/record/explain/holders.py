"""Finds the attribute or variable that keeps a leak alive."""

from __future__ import annotations

import gc
import sys
from collections import Counter, deque
from collections.abc import Iterator
from types import CellType, ModuleType

import torch

from pytest_opprof.record.explain.user_code import Owner, UserCode
from pytest_opprof.record.stepper import Stepper, Steps

__tracebackhide__ = True

_CONTAINERS = (list, dict, set, deque, tuple)
_MOST_LEAKS = 3
_MOST_LEVELS = 5  # each is a pass over all objects, of about 20 ms


def find_holders(stepper: Stepper, steps: int, code: UserCode) -> Steps[list[str]]:
    """Follows the tensors that outlive that many steps, and the containers that grow in them."""
    sizes = {id(candidate): _size(candidate) for candidate in _candidates()}
    for _ in range(steps):
        yield from stepper.step()
    born = {id(candidate) for candidate in _candidates() if id(candidate) not in sizes}
    grown = {
        id(candidate): _size(candidate)
        for candidate in _candidates()
        if _size(candidate) > sizes.get(id(candidate), 1 << 60)
    }
    for _ in range(steps):
        yield from stepper.step()
    leaks = [
        candidate
        for candidate in _candidates()
        if (issubclass(type(candidate), torch.Tensor) and id(candidate) in born)
        or _size(candidate) > grown.get(id(candidate), 1 << 60)
    ]
    leaks.sort(key=lambda leak: -_size_bytes(leak))
    del leaks[_MOST_LEAKS:]
    names = Counter(name for n in range(len(leaks)) for name in _names(leaks, n, code))
    return [name for name, _ in names.most_common(1)]


def _candidates() -> Iterator[object]:
    gc.collect()
    # By type(), since isinstance would wake lazy proxies.
    return (
        tracked
        for tracked in gc.get_objects()
        if issubclass(type(tracked), (*_CONTAINERS, torch.Tensor))
    )


def _size(one: object) -> int:
    base = next((base for base in _CONTAINERS if issubclass(type(one), base)), None)
    return base.__len__(one) if base else 0  # type: ignore[arg-type]


def _size_bytes(one: object) -> int:
    return one.nbytes if type(one) is torch.Tensor and one.layout is torch.strided else 0


def _names(leaks: list[object], number: int, code: UserCode) -> list[str]:
    """The nearest attributes or variables from which the leak can be reached."""
    level, ours = [leaks[number]], {id(leaks)}
    modules = {
        id(vars(module)): module
        for module in list(sys.modules.values())
        if type(module) is ModuleType
    }
    keys: dict[int, str] = {}  # for a dict, the key under which it leads to the leak
    for _ in range(_MOST_LEVELS):
        ours |= {id(level), *(ids := set(map(id, level)))}
        names = []
        further: list[object] = []
        ours.add(id(further))
        for holder in gc.get_referrers(*level):
            kind = type(holder)
            if id(holder) in ours or kind is CellType:
                continue
            if issubclass(kind, _CONTAINERS):
                further.append(holder)
                key = _key(holder, ids) if issubclass(kind, dict) else ""
                keys[id(holder)] = key
                if module := modules.get(id(holder)):
                    names.append((key, getattr(module, "__file__", None)))
            elif type(fields := getattr(holder, "__dict__", None)) is dict:
                key = keys.get(id(fields)) or _key(fields, ids)
                file = getattr(sys.modules.get(kind.__module__), "__file__", None)
                names += [(f"{kind.__name__}.{key}", file)] if key else []
        named = [
            f"{name} in {code.place(file, 1).source.removesuffix(':1')}"
            for name, file in names
            if file and code.owner(file) is not Owner.HARNESS
        ]
        if named or not further:
            return named
        level = further
    return []


def _key(holder: dict[object, object], ids: set[int]) -> str:
    keys = (key for key, value in dict.items(holder) if id(value) in ids)
    return next((key for key in keys if isinstance(key, str)), "")
