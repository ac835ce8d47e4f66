"""The ranks of one distributed job side by side: who waits for whom, and in which collectives.

A collective cannot end before its last rank has arrived. That rank spends the least time in it,
which is the transfer; whatever another rank spends on top of that is waiting. Only durations are
compared, so the ranks' clocks need not agree.

Each rank's trace is reduced to its totals, steps and collectives, so only one is held at a time.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from msgspec import Struct

from pytest_opprof.lanes.swimlanes import is_communication
from pytest_opprof.lanes.totals import summarise
from pytest_opprof.model.units import plural
from pytest_opprof.traces.chrome import origin_ns
from pytest_opprof.traces.events import HOST_COLLECTIVES, Event, Kind, Trace
from pytest_opprof.traces.intervals import Finder, length_ns, span_ns, union

# Each has one peer, which the trace does not name.
_POINT_TO_POINT = re.compile(r"(^|[:_])(send|recv|receive|recvAnySource)$")
# Device clocks of one host differ by some microseconds, and the shortest collectives last as long.
_CLOCK_SLACK_NS = 50_000
# Calls that merely follow one another may touch. A busy host can end a true match raggedly.
_LEAST_TOGETHER = 0.1
# Wrongly matched calls end at unrelated times, so no one correction makes nearly all of them meet.
_NEARLY_ALL = 0.9


class Call(NamedTuple):
    """One rank's part in a collective."""

    rank: int
    name: str
    group: str  # "" where the trace does not say
    elements: int | None
    step: str
    start_ns: int
    dur_ns: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.dur_ns


class Collective(NamedTuple):
    calls: list[Call]  # one for each rank

    @property
    def last(self) -> Call:
        """Of the rank that arrived last."""
        return min(self.calls, key=lambda call: call.dur_ns)


def find_calls(trace: Trace, rank: int) -> list[Call]:
    """In order of time. A device's call belongs to the step that launched it."""
    steps = sorted((e for e in trace.events if e.kind is Kind.STEP), key=lambda e: e.start_ns)
    in_step = Finder((step.start_ns, step.end_ns) for step in steps)
    launched_ns = {
        event.correlation: event.start_ns
        for event in trace.events
        if event.correlation and event.kind in (Kind.LAUNCH, Kind.STEP)
    }
    calls = []
    for event in filter(is_call, trace.events):
        index = in_step.index(launched_ns.get(event.correlation, event.start_ns))
        args = event.args or {}
        group = [args.get("Process Group Name"), args.get("Process Group Ranks")]
        calls.append(
            Call(
                rank,
                call_name(event),
                " ".join(str(part) for part in group if part is not None),
                _elements(event),
                "" if index is None else steps[index].name,
                event.start_ns,
                event.dur_ns,
            )
        )
    return sorted(calls, key=lambda call: call.start_ns)


def match(calls: Mapping[int, Sequence[Call]]) -> tuple[list[Collective], dict[int, int]]:
    """The collectives, and how far each rank's clock is ahead where the clocks disagree."""
    candidates = list(_in_same_order(calls))
    as_recorded = [collective for collective in candidates if _meets(collective, {})]
    ahead_ns = _clocks_ahead_ns(candidates)
    corrected = [collective for collective in candidates if _meets(collective, ahead_ns)]
    if len(as_recorded) < _NEARLY_ALL * len(candidates) <= len(corrected):
        return corrected, ahead_ns
    return as_recorded, {}


def is_call(event: Event) -> bool:
    if event.kind in (Kind.KERNEL, Kind.COLLECTIVE):
        return is_communication(event)
    return event.kind in (Kind.REGION, Kind.OP) and event.name.startswith(HOST_COLLECTIVES)


def call_name(event: Event) -> str:
    if named := (event.args or {}).get("Collective name"):
        return f"nccl:{named}"
    return event.name.partition("(")[0]


def _elements(event: Event) -> int | None:
    if event.args:
        elements = event.args.get("In msg nelems")
        return elements if isinstance(elements, int) else None
    shape = event.inputs.shapes[0] if event.inputs and event.inputs.shapes else None
    if not shape or not all(isinstance(size, int) for size in shape):
        return None
    return math.prod(shape)


def _in_same_order(calls: Mapping[int, Sequence[Call]]) -> Iterator[Collective]:
    """Ranks call a group's collectives in one order, so the nth of a kind is the same on each."""
    kinds: dict[tuple[object, ...], dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in calls.items():
        for call in own:
            if not _POINT_TO_POINT.search(call.name):
                # Threads may start two reductions in either order. Other sizes can differ by rank.
                size = call.elements if "reduce" in call.name.lower() else None
                kinds[call.step, call.group, call.name, size][rank].append(call)
    for by_rank in kinds.values():
        if len(by_rank) > 1 and len({len(own) for own in by_rank.values()}) == 1:
            yield from (Collective(list(same)) for same in zip(*by_rank.values(), strict=True))


def _meets(collective: Collective, ahead_ns: Mapping[int, int]) -> bool:
    """Whether every rank was in it at once, for a fair part of the transfer."""
    last_start_ns = max(call.start_ns - ahead_ns.get(call.rank, 0) for call in collective.calls)
    first_end_ns = min(call.end_ns - ahead_ns.get(call.rank, 0) for call in collective.calls)
    together_ns = first_end_ns - last_start_ns + _CLOCK_SLACK_NS
    return together_ns >= _LEAST_TOGETHER * collective.last.dur_ns


def _clocks_ahead_ns(collectives: list[Collective]) -> dict[int, int]:
    """A collective ends at about the same time on all its ranks, which ties their clocks."""
    later_ns: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for first, *others in (collective.calls for collective in collectives):
        for call in others:
            later_ns[first.rank][call.rank].append(call.end_ns - first.end_ns)
            later_ns[call.rank][first.rank].append(first.end_ns - call.end_ns)
    ahead_ns: dict[int, int] = {}
    for root in sorted(later_ns):
        pending = [] if root in ahead_ns else [root]
        ahead_ns.setdefault(root, 0)
        while pending:
            rank = pending.pop()
            for peer, differences_ns in later_ns[rank].items():
                if peer not in ahead_ns:
                    ahead_ns[peer] = ahead_ns[rank] + median_low(differences_ns)
                    pending.append(peer)
    return ahead_ns


# Some rank is always last. Below this share of the time, curing it would not be noticed.
_STRAGGLER_SHARE = 0.05


class Rank(Struct, kw_only=True):
    """Times are totals for the whole trace, and calls that overlap count once."""

    number: int
    file: str
    start_ns: int
    span_ns: int
    steps: list[Event]
    calls: list[Call]
    kernel_count: int
    kernel_ns: int | None
    busy_ns: int | None
    compute_ns: int | None  # on the CPU, the time in operators
    flops: int | None
    communication_ns: int
    notes: list[str]
    # These need the other ranks.
    waiting_ns: int = 0
    transfer_ns: int = 0
    held_up_ns: int = 0  # how long the ranks that waited for this one did so, on average
    times_last: int = 0
    clock_ahead_ns: int = 0

    @property
    def step_ns(self) -> int | None:
        return round(median(step.dur_ns for step in self.steps)) if self.steps else None


class CollectiveTotal(Struct):
    """The calls of one kind and size among the same ranks, summed even where they overlap."""

    name: str
    elements: int | None
    ranks: list[int]
    calls: int
    waiting_ns: int  # the mean of the ranks that were not last
    transfer_ns: int
    last_rank: int  # the one for which the others waited longest


class Job(Struct):
    ranks: list[Rank]
    world_size: int | None
    collectives: list[Collective]
    totals: list[CollectiveTotal]  # longest first
    straggler: Rank | None
    notes: list[str]

    @property
    def slowest(self) -> Rank:
        """The straggler, or else the rank that spends longest in its steps without waiting."""
        return self.straggler or max(self.ranks, key=_own_ns)


def reduce_rank(number: int, file: str, trace: Trace) -> Rank:
    summary, calls = summarise(trace), find_calls(trace, number)
    compute_ns = summary.swimlanes.overlap.compute_ns if summary.swimlanes else None
    if trace.device == "cpu" and trace.has_all_detail:
        operators = (event for event in trace.events if event.kind is Kind.OP)
        compute_ns = length_ns(union(e for e in operators if "c10d" not in e.name))
    return Rank(
        number=number,
        file=file,
        start_ns=origin_ns(trace),
        span_ns=span_ns(trace.events),
        steps=sorted((e for e in trace.events if e.kind is Kind.STEP), key=lambda e: e.start_ns),
        calls=calls,
        kernel_count=summary.kernel_count,
        kernel_ns=summary.kernel_ns,
        busy_ns=summary.busy_ns,
        compute_ns=compute_ns,
        flops=summary.flops,
        communication_ns=_covered_ns(calls),
        notes=summary.notes + ([f"The file is damaged: {trace.damage}."] if trace.damage else []),
    )


def analyse_job(ranks: list[Rank], world_size: int | None) -> Job:
    collectives, ahead_ns = match({rank.number: rank.calls for rank in ranks})
    matched: dict[int, list[Call]] = defaultdict(list)
    waits: dict[int, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for collective in collectives:
        last = collective.last
        for call in collective.calls:
            matched[call.rank].append(call)
            if call is not last:
                waits[call.rank][last.rank].append(call._replace(dur_ns=call.dur_ns - last.dur_ns))
    times_last = Counter(collective.last.rank for collective in collectives)
    for rank in ranks:
        rank.waiting_ns = _covered_ns(wait for own in waits[rank.number].values() for wait in own)
        rank.transfer_ns = _covered_ns(matched[rank.number]) - rank.waiting_ns
        held_ns = [_covered_ns(own[rank.number]) for own in waits.values() if rank.number in own]
        rank.held_up_ns = round(fmean(held_ns or [0]))
        rank.times_last = times_last[rank.number]
        rank.clock_ahead_ns = ahead_ns.get(rank.number, 0)
    # A rank that is late only because it waited for another is not the cause.
    worst = max(ranks, key=lambda rank: rank.held_up_ns - rank.waiting_ns)
    is_straggler = worst.held_up_ns - worst.waiting_ns > _STRAGGLER_SHARE * worst.span_ns
    notes = _notes(ranks, world_size, sum(map(len, matched.values())))
    return Job(
        ranks, world_size, collectives, _totals(collectives), worst if is_straggler else None, notes
    )


def _own_ns(rank: Rank) -> int:
    return (sum(step.dur_ns for step in rank.steps) or rank.span_ns) - rank.waiting_ns


def _covered_ns(calls: Iterable[Call]) -> int:
    return length_ns(union(Event("", Kind.OTHER, 0, call.start_ns, call.dur_ns) for call in calls))


def _totals(collectives: Sequence[Collective]) -> list[CollectiveTotal]:
    kinds = defaultdict(list)
    for collective in collectives:
        first = collective.calls[0]
        kinds[first.name, first.elements, tuple(call.rank for call in collective.calls)].append(
            collective
        )
    totals = []
    for (name, elements, ranks), same in kinds.items():
        waited_ns: Counter[int] = Counter()
        transfer_ns = 0
        for collective in same:
            last = collective.last
            others_ns = fmean(call.dur_ns for call in collective.calls if call is not last)
            waited_ns[last.rank] += round(others_ns) - last.dur_ns
            transfer_ns += last.dur_ns
        last_rank = waited_ns.most_common(1)[0][0]
        totals.append(
            CollectiveTotal(
                name, elements, list(ranks), len(same), waited_ns.total(), transfer_ns, last_rank
            )
        )
    return sorted(totals, key=lambda total: -total.waiting_ns - total.transfer_ns)


def _notes(ranks: list[Rank], world_size: int | None, matched_calls: int) -> list[str]:
    notes = []
    if len(ranks) < (world_size or ranks[-1].number + 1):
        size = world_size or f"{ranks[-1].number + 1} or more"
        notes.append(
            f"The folder holds {len(ranks)} of the job's {size} ranks. Waiting for one of the "
            "others counts as transfer."
        )
    calls = sum(len(rank.calls) for rank in ranks)
    if not calls:
        notes.append("The traces hold no collectives, so no waiting can be seen.")
    elif matched_calls < calls:
        notes.append(
            f"{calls - matched_calls} of {plural(calls, 'communication call')} are sends and "
            "receives, or match no call on the other ranks. They count as communication, but as "
            "neither waiting nor transfer."
        )
    if any(rank.clock_ahead_ns for rank in ranks):
        notes.append("The ranks' clocks disagree, and are lined up by the ends of the collectives.")
    return notes
