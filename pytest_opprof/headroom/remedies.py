"""Changes that the trace gives evidence for. benchmarks/headroom tries each on the CPU."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from math import prod
from typing import TypeVar

from pytest_opprof.headroom.traffic import ELEMENTWISE, base_name, tensors_of
from pytest_opprof.headroom.typical_step import OPTIMIZER, Call, TypicalStep
from pytest_opprof.model.headroom import Remedy
from pytest_opprof.model.units import plural

K = TypeVar("K")
V = TypeVar("V")

# Less than this share of a step is lost in a check's noise.
_LEAST_SHARE = 0.05
_HAVE_FUSED = re.compile(rf"{OPTIMIZER}(Adam|AdamW|SGD|Adagrad)\.step")
_FEWEST_IN_A_LOOP = 8
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_SOFTMAX = ("softmax", "_softmax")
_MOST_BESIDE_SOFTMAX = 8  # scaling, a bias, a mask and casts
_FEWEST_IN_A_CHAIN = 3
# Entering compiled code costs some tens of microseconds, which a shorter chain does not win back.
_SHORTEST_CHAIN_US = 200
_READS = ("item", "is_nonzero", "_local_scalar_dense")
_PICKING = ("aten::select", "aten::unbind")
_COPYING = ("contiguous", "reshape", "flatten", "to", "type_as")


def find_remedies(step: TypicalStep, wall_us: float, scale: float) -> list[Remedy]:
    """`scale` turns a profiled time into its part of `wall_us`."""
    finder = _Finder(step, scale, idle_share=1 - step.busy_us / wall_us)
    found = [
        *finder.optimizers(),
        *finder.attention(),  # before chains and copies, which it would also remove
        *finder.syncs(),
        *finder.chains(),
        *finder.copies(),
    ]
    worthwhile = [remedy for remedy in found if remedy.time_us >= _LEAST_SHARE * wall_us]
    return sorted(worthwhile, key=lambda remedy: -remedy.time_us)


class _Finder:
    def __init__(self, step: TypicalStep, scale: float, idle_share: float) -> None:
        self._step = step
        self._scale = scale
        self._idle_share = max(idle_share, 0)
        self._forward = [
            call for call in step.calls if call.tasks and not (call.is_backward or call.optimizer)
        ]
        self._claimed: set[int] = set()
        self._backward_us = _backward_us(step.calls)

    def optimizers(self) -> Iterator[Remedy]:
        steps = _grouped((call.optimizer, call) for call in self._step.calls if call.optimizer)
        for label, calls in steps.items():
            ops = [task.op for call in calls for task in call.tasks]
            loops = len(ops) >= _FEWEST_IN_A_LOOP
            batched = any("_fused_" in op or "_foreach_" in op for op in ops)
            if (match := _HAVE_FUSED.fullmatch(label)) and loops and not batched:
                yield Remedy(
                    "optimizer",
                    _source(calls),
                    self._time_us(calls) + self._launching_us(calls),
                    f"{match[1]} updates its parameters one by one, with {len(ops)} operators",
                    f"pass fused=True to {match[1]}",
                )

    def attention(self) -> Iterator[Remedy]:
        calls, found = self._forward, []
        products = [at for at, call in enumerate(calls) if base_name(call.op) in _PRODUCTS]
        for first, second in pairwise(products):
            between = calls[first + 1 : second]
            softmax = [call for call in between if base_name(call.op) in _SOFTMAX]
            # The CPU's fused kernel has no dropout, so torch would fall back on the same operators.
            drops = any("dropout" in call.op for call in between) and not self._step.on_device
            if (
                len(softmax) == 1
                and len(_shape(softmax[0])) >= 3
                and len(between) <= _MOST_BESIDE_SOFTMAX
                and not any(task.flops for call in between for task in call.tasks)
                and not drops
            ):
                self._claimed.update(map(id, between))
                found.append((softmax[0].detail("source"), between))
        for source, runs in _grouped(found).items():
            yield Remedy(
                "attention",
                source,
                sum(map(self._time_us, runs)),
                f"a product, a softmax and a product write out the attention scores{_times(runs)}",
                "call F.scaled_dot_product_attention, or pass need_weights=False to "
                "nn.MultiheadAttention",
            )

    def syncs(self) -> Iterator[Remedy]:
        on_device, before, found = self._step.on_device, None, []
        for call in self._step.calls:
            if not (call.syncs and base_name(call.op) in _READS):
                before = call
            # The CPU has nothing to wait for, so only picking out single elements costs it much.
            elif before and not call.optimizer and (on_device or before.op in _PICKING):
                # Where a trace has no lines, the same operator before each read shows the loop.
                source = call.detail("source")
                found.append(((source, source or before.op), (before, call)))
        for (source, _), pairs in _grouped(found).items():
            if len(pairs) >= _FEWEST_IN_A_LOOP:
                picks = {id(pick): pick for pick, _ in pairs if pick.op in _PICKING}
                calls = [*picks.values(), *(read for _, read in pairs)]
                yield Remedy(
                    "syncs",
                    source,
                    self._time_us(calls) + self._launching_us(calls),
                    f"{len(pairs)} values are read from tensors one at a time",
                    "keep the values in one tensor, and read it once with .tolist()",
                )

    def chains(self) -> Iterator[Remedy]:
        found = []
        for elements, group in groupby(self._forward, self._elements):
            run = list(group)
            long_enough = self._time_us(run) >= _SHORTEST_CHAIN_US
            if elements and len(run) >= _FEWEST_IN_A_CHAIN and long_enough:
                found.append((_source(run), run))
        for source, runs in _grouped(found).items():
            yield Remedy(
                "elementwise",
                source,
                sum(map(self._time_us, runs)),
                f"{max(map(len, runs))} element-wise operators in a row each make a pass over "
                f"their data{_times(runs)}",
                "put them in a function under torch.compile, which fuses them",
            )

    def copies(self) -> Iterator[Remedy]:
        found = []
        for call in self._forward:
            copies = any(task.op == "aten::copy_" for task in call.tasks)
            if base_name(call.op) in _COPYING and copies and id(call) not in self._claimed:
                changed = "dtype" if base_name(call.op) in ("to", "type_as") else "layout"
                found.append(((call.detail("source"), changed), call))
        for (source, changed), calls in _grouped(found).items():
            yield Remedy(
                "copies",
                source,
                self._time_us(calls),
                f"{calls[0].op} makes {plural(len(calls), 'copy', 'copies')} to change a {changed}",
                f"keep the tensor in the {changed} that is needed, or convert it once, before "
                "the step",
            )

    def _elements(self, call: Call) -> int:
        """0 unless it is element-wise. A trace has no data flow, so equal sizes stand for it."""
        if base_name(call.op) not in ELEMENTWISE or id(call) in self._claimed:
            return 0
        return max((prod(tensor.shape) for tensor in tensors_of(call.node.event.inputs)), default=0)

    def _time_us(self, calls: list[Call]) -> float:
        """With that of their gradients."""
        return self._scale * sum(call.time_us + self._backward_us[id(call)] for call in calls)

    def _launching_us(self, calls: list[Call]) -> float:
        """A device's idle time, by these calls' share of the host's time."""
        host_us = sum(call.node.event.dur_ns for call in calls) / 1000
        return host_us * self._idle_share if self._step.on_device else 0.0


def _backward_us(calls: list[Call]) -> dict[int, float]:
    """By the id of the forward call, which is the last with a backward node's number."""
    makers: dict[int, Call] = {}
    times_us: dict[int, float] = defaultdict(float)
    for call in calls:
        if not call.is_backward:
            makers.update({node.event.sequence: call for node in call.node.walk()})
        elif (number := call.node.event.sequence) >= 0 and number in makers:
            times_us[id(makers[number])] += call.time_us
    return times_us


def _grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _shape(call: Call) -> tuple[int, ...]:
    return next((tensor.shape for tensor in tensors_of(call.node.event.inputs)), ())


def _source(calls: list[Call]) -> str:
    return next(filter(None, (call.detail("source") for call in calls)), "")


def _times(runs: list[list[Call]]) -> str:
    return f", {len(runs)} times" if runs[1:] else ""
