"""One typical step as a list of calls, each with its time and the work that it cannot avoid."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median

from msgspec import Struct

from pytest_opprof.count.calls import BACKWARD, is_bookkeeping, is_compiled, stable_name
from pytest_opprof.count.counting import IncompleteProfile
from pytest_opprof.count.flops import count_flops
from pytest_opprof.count.flops.registry import REGISTERED
from pytest_opprof.count.flops.tally import COMPILED_KERNELS, Role, role_of
from pytest_opprof.count.imported import count_trace
from pytest_opprof.count.steps import Node, Step, nest, sync_finder
from pytest_opprof.headroom import traffic
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind, Trace
from pytest_opprof.traces.intervals import length_ns, union

OPTIMIZER = "Optimizer.step#"
HOST_COPIES = "copies between host and device"
# Python takes up to about this long to reach the next operator through a few modules, under the
# profiler. A longer pause is other work, and a wrapper that takes longer does work of its own.
_CALLING_US = 100
_TF32_KERNEL = re.compile(r"[tx]f32|tensorop_s\d+\w*gemm_\d", re.IGNORECASE)
_CROSSES_THE_BUS = re.compile(r"HtoD|DtoH|HostToDevice|DeviceToHost")
_AUTOGRAD = re.compile(r"(torch::)?autograd::|\w+Backward\d$")
_ATTENTION = re.compile(r"aten::_?(scaled_dot_product|flash|efficient|cudnn)\w*attention")


class Task(Struct):
    """An innermost operator that does work."""

    op: str
    time_us: float
    flops: int = 0
    dtype: str = ""  # of its FLOPs
    size_bytes: int | None = None  # None without a model


class Call(Struct):
    """An outermost operator. On a device, its time is that of its kernels."""

    node: Node
    time_us: float
    tasks: list[Task]
    optimizer: str = ""  # the label of the optimizer's step that it is part of
    syncs: int = 0

    @property
    def op(self) -> str:
        """For compiled code, the library call in it that takes longest."""
        modelled = [task for task in self.tasks if task.size_bytes is not None]
        if modelled and is_compiled(self.node.event):
            return max(modelled, key=lambda task: task.time_us).op
        return stable_name(self.node.event.name)

    @property
    def is_backward(self) -> bool:
        return self.node.event.name.startswith(BACKWARD)

    def detail(self, key: str) -> str:
        event, op = self.node.event, self.op
        if is_compiled(event):
            event = next((node.event for node in self.node.walk() if node.event.name == op), event)
        return str((event.args or {}).get(key, ""))


class TypicalStep(Struct):
    calls: list[Call]  # in order
    on_device: bool
    wall_us: float  # under the profiler
    busy_us: float  # of a device
    outside_us: float  # on the CPU, long stretches without an operator
    bare_kernels_us: float

    @property
    def dtypes(self) -> set[str]:
        return {task.dtype for call in self.calls for task in call.tasks if task.flops}


def typical_step(trace: Trace) -> TypicalStep:
    """The step of median length. Raises IncompleteProfile if the trace cannot give one."""
    if not trace.has_all_detail:
        raise IncompleteProfile("the trace is too large to keep every operator; use a smaller step")
    counted, timing = count_trace(trace)
    has_operators = any(event.kind is Kind.OP for event in trace.events)
    if (has_operators or trace.device != "cpu") and not any(e.inputs for e in trace.events):
        raise IncompleteProfile(
            "the trace has no operators' shapes; record with record_shapes=True"
        )
    on_device = trace.device != "cpu"
    steps = sorted(counted.steps, key=lambda step: step.busy_ns or step.range.dur_ns)
    step = steps[(len(steps) - 1) // 2]
    typical = _Reader(step, trace).read()
    # An interrupt lengthens one call in one step, so a like step that was quicker corrects it.
    if steps[0] is not step and not on_device:
        quickest = _Reader(steps[0], trace).read()
        if _outline(quickest) == _outline(typical):
            pairs = zip(typical.calls, quickest.calls, strict=True)
            typical.calls = [min(pair, key=lambda call: call.time_us) for pair in pairs]
            typical.outside_us = min(typical.outside_us, quickest.outside_us)
    typical.wall_us = median(timing.wall_us)
    return typical


def _outline(step: TypicalStep) -> list[object]:
    return [(call.op, [task.size_bytes for task in call.tasks]) for call in step.calls]


def _outermost(nodes: Iterable[Node], optimizer: str = "") -> Iterator[tuple[Node, str]]:
    for node in nodes:
        event = node.event
        if is_bookkeeping(event):
            continue
        if event.kind is Kind.OP and not event.name.startswith(OPTIMIZER):
            yield node, optimizer
        else:
            label = event.name if event.name.startswith(OPTIMIZER) else optimizer
            yield from _outermost(node.children, label)


class _Reader:
    def __init__(self, step: Step, trace: Trace) -> None:
        self._step = step
        self._on_device = trace.device != "cpu"
        self._pauses = union(e for e in trace.events if e.name == labels.PAUSED)
        self._started: dict[int, list[Event]] = defaultdict(list)
        for event in step.device:
            if event.correlation:
                self._started[event.correlation].append(event)
        dtypes = Counter(e.inputs.dtypes[0] for e in step.host if e.inputs and e.inputs.dtypes)
        floats = ("float", "c10::BFloat16", "c10::Half", "double")
        self._usual_dtype = max(floats, key=dtypes.__getitem__)

    def read(self) -> TypicalStep:
        step, is_sync = self._step, sync_finder(self._step)
        calls = [
            Call(
                node,
                self._time_us(node),
                list(self._tasks(node, compiled=False)),
                optimizer,
                sum(is_sync(one.event) for one in node.walk()),
            )
            for node, optimizer in _outermost(nest(step.host))
        ]
        calls.sort(key=lambda call: call.node.event.start_ns)
        outside_us = 0.0 if self._on_device else self._share_out_gaps(calls)
        claimed = {node.event.correlation for call in calls for node in call.node.walk()} - {0}
        bare_ns = length_ns(union(e for e in step.device if e.correlation not in claimed))
        return TypicalStep(
            calls, self._on_device, 0.0, step.busy_ns / 1000, outside_us, bare_ns / 1000
        )

    def _share_out_gaps(self, calls: list[Call]) -> float:
        """A short gap is the cost of making the next call. Returns the time in all others."""
        outside_us, done_ns = 0.0, self._step.range.start_ns
        for call in calls:
            gap_us = self._unpaused_us(done_ns, call.node.event.start_ns)
            if gap_us <= _CALLING_US:
                call.time_us += gap_us
            else:
                outside_us += gap_us
            done_ns = max(done_ns, call.node.event.end_ns)
        last_us = self._unpaused_us(done_ns, self._step.range.end_ns)
        return outside_us + (last_us if last_us > _CALLING_US or not calls else 0)

    def _unpaused_us(self, start_ns: int, end_ns: int) -> float:
        paused_ns = sum(max(0, min(end, end_ns) - max(at, start_ns)) for at, end in self._pauses)
        return max(0, end_ns - start_ns - paused_ns) / 1000

    def _kernels(self, node: Node) -> list[Event]:
        numbers = {one.event.correlation for one in node.walk()} if self._on_device else set()
        return [kernel for number in numbers for kernel in self._started.get(number, ())]

    def _time_us(self, node: Node) -> float:
        on_device = self._on_device
        return (length_ns(union(self._kernels(node))) if on_device else node.event.dur_ns) / 1000

    def _tasks(self, node: Node, *, compiled: bool) -> Iterator[Task]:
        name, time_us = node.event.name, self._time_us(node)
        if self._on_device and not time_us:
            return
        inner = [child for child in node.children if child.event.kind is not Kind.LAUNCH]
        if task := self._modelled(node, inner, time_us):
            yield from [task] if task.flops or task.size_bytes != 0 else []
            return
        compiled = compiled or is_compiled(node.event)
        tasks = [task for child in inner for task in self._tasks(child, compiled=compiled)]
        own_us = time_us - sum(map(self._time_us, inner))
        # On a device, anything more than rounding is a kernel that it launched itself.
        works = own_us > 0.01 * time_us if self._on_device else _works(node, own_us)
        if not works:
            yield from tasks
        elif compiled or any(task.flops for task in tasks):
            yield from [*tasks, Task(COMPILED_KERNELS if compiled else stable_name(name), own_us)]
        else:  # the copies and fills that it calls are no model of it
            yield Task(stable_name(name), time_us)

    def _modelled(self, node: Node, inner: list[Node], time_us: float) -> Task | None:
        """None if the operators inside it say more."""
        event, role = node.event, role_of(node.event.name)
        if event.kind is not Kind.OP:
            return None
        tensors = traffic.tensors_of(event.inputs, self._usual_dtype)
        if role in (Role.FORMULA, Role.HEAVY) or event.name in REGISTERED:
            counted = count_flops(node)
            if counted.uncounted or not tensors:
                return Task(event.name, time_us)
            # Under autocast only the inner operator has the dtype that was used.
            if event.name not in REGISTERED and (
                0 < counted.total <= sum(count_flops(child).total for child in inner)
            ):
                return None
            flops = counted.total // 2 if _is_causal(event) else counted.total
            size_bytes = traffic.product_bytes(event.name, tensors, flops)
            return Task(event.name, time_us, flops, self._dtype(node, tensors), size_bytes)
        if traffic.base_name(event.name) in traffic.MAY_CALL_OTHERS:
            return None
        moved = traffic.moved_bytes(event.name, tensors, on_device=self._on_device)
        # On the CPU, a foreach operator is a loop over others, which have their dtypes.
        if moved is None or ("_foreach_" in event.name and inner and not self._on_device):
            return None
        if moved and any(_CROSSES_THE_BUS.search(event.name) for event in self._kernels(node)):
            return Task(HOST_COPIES, time_us)
        return Task(event.name, time_us, size_bytes=moved)

    def _dtype(self, node: Node, tensors: list[traffic.Tensor]) -> str:
        dtype = max(tensors[:3], key=lambda tensor: len(tensor.shape)).dtype
        in_tf32 = dtype == "float32" and any(
            _TF32_KERNEL.search(k.name) for k in self._kernels(node)
        )
        return "tf32" if in_tf32 else dtype


def _works(node: Node, own_us: float) -> bool:
    """Whether something without a model computes on the CPU, and does not just call others."""
    event, role = node.event, role_of(node.event.name)
    if is_compiled(event):
        return True
    calls_others = traffic.base_name(event.name) in traffic.MAY_CALL_OTHERS
    if calls_others or role is Role.FORMULA or _AUTOGRAD.match(event.name):
        return False
    is_innermost = role is not Role.WRAPPER and event.kind is Kind.OP and not node.children
    return is_innermost or own_us > max(_CALLING_US, event.dur_ns / 2000)


def _is_causal(event: Event) -> bool:
    """Such a kernel may skip half of the counted FLOPs. The flag follows the dropout rate."""
    if not (event.inputs and _ATTENTION.match(event.name)):
        return False
    flags = (flag for rate, flag in pairwise(event.inputs.scalars) if isinstance(rate, float))
    return next((flag for flag in flags if isinstance(flag, bool)), False)
