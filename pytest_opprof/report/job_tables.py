"""A job's ranks and collectives: as sentences, as JSON, and as one short timeline."""

from __future__ import annotations

from typing import Any

import msgspec

from pytest_opprof.lanes.stragglers import Job, Rank
from pytest_opprof.model.units import format_us, name_ranks, plural
from pytest_opprof.traces.events import Event, Kind, Lane, Trace

RANK_TITLES = ("step", "compute", "communication", "waiting", "transfer", "others wait", "rank")
COLLECTIVE_TITLES = ("calls", "waiting", "transfer", "last rank", "elements", "collective")


def describe_straggler(job: Job) -> str:
    if not job.collectives:
        return "No collective could be matched across the ranks, so the straggler is unknown."
    if (rank := job.straggler) is None:
        return "No straggler: no one rank keeps the others waiting for long."
    return (
        f"Rank {rank.number} is the straggler: the others wait {_time(rank.held_up_ns)} for it, "
        f"{rank.held_up_ns / rank.span_ns:.0%} of the time. It arrives last at {rank.times_last} "
        f"of {plural(len(job.collectives), 'collective')}."
    )


def rank_cells(job: Job) -> list[tuple[str, ...]]:
    """Under RANK_TITLES, with the rank for which the others wait longest first."""
    return [
        (*map(_time, rank_times_ns(rank)), str(rank.number))
        for rank in sorted(job.ranks, key=lambda rank: -rank.held_up_ns)
    ]


def rank_times_ns(rank: Rank) -> tuple[int | None, ...]:
    return (
        rank.step_ns,
        rank.compute_ns,
        rank.communication_ns,
        rank.waiting_ns,
        rank.transfer_ns,
        rank.held_up_ns,
    )


def collective_cells(job: Job) -> list[tuple[str, ...]]:
    """Under COLLECTIVE_TITLES."""
    return [
        (
            str(collective_total.calls),
            _time(collective_total.waiting_ns),
            _time(collective_total.transfer_ns),
            str(collective_total.last_rank),
            "-" if collective_total.elements is None else f"{collective_total.elements:,}",
            collective_total.name
            + (
                f", {name_ranks(collective_total.ranks)}"
                if len(collective_total.ranks) < len(job.ranks)
                else ""
            ),
        )
        for collective_total in job.totals
    ]


def job_notes(job: Job) -> list[str]:
    """The job's own, then each of its ranks' once."""
    noted: dict[str, list[int]] = {}
    for rank in job.ranks:
        for note in rank.notes:
            noted.setdefault(note, []).append(rank.number)
    return job.notes + [f"{name_ranks(numbers)}: {note}" for note, numbers in noted.items()]


def job_keys(job: Job | None) -> dict[str, Any]:
    """For JSON. These keys are a promise."""
    if job is None:
        return dict.fromkeys(("ranks", "straggler", "collective_times"))
    return {
        "ranks": [
            {
                "rank": rank.number,
                "file": rank.file.encode(errors="replace").decode(),
                "steps": len(rank.steps),
                "step_us": _us(rank.step_ns),
                "kernel_count": rank.kernel_count,
                "kernel_time_us": _us(rank.kernel_ns),
                "busy_us": _us(rank.busy_ns),
                "flops": rank.flops,
                "compute_us": _us(rank.compute_ns),
                "communication_us": _us(rank.communication_ns),
                "waiting_us": _us(rank.waiting_ns),
                "transfer_us": _us(rank.transfer_ns),
                "others_wait_us": _us(rank.held_up_ns),
            }
            for rank in job.ranks
        ],
        "straggler": job.straggler.number if job.straggler else None,
        "collective_times": [
            {
                "name": collective_total.name,
                "elements": collective_total.elements,
                "ranks": collective_total.ranks,
                "calls": collective_total.calls,
                "waiting_us": _us(collective_total.waiting_ns),
                "transfer_us": _us(collective_total.transfer_ns),
                "last_rank": collective_total.last_rank,
            }
            for collective_total in job.totals
        ],
    }


def with_job_keys(results_json: bytes, new: Job, old: Job) -> bytes:
    """The JSON of a diff, whose one result gains the ranks of both sides."""
    document = msgspec.json.decode(results_json)
    document["results"][0] |= job_keys(new) | {"baseline_ranks": job_keys(old)["ranks"]}
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def zero_ns(job: Job) -> int:
    """When the first rank's trace starts, by the clock that all are lined up with."""
    return min(rank.start_ns - rank.clock_ahead_ns for rank in job.ranks)


def job_timeline(job: Job) -> Trace:
    """A lane for each rank, with only its steps and its communication."""
    trace = Trace([Lane(f"rank {rank.number}", "collectives", True) for rank in job.ranks])
    lasts = {
        call: last
        for collective in job.collectives
        for last in [collective.last]
        for call in collective.calls
    }
    for lane, rank in enumerate(job.ranks):
        spans = [(step.name, Kind.STEP, step.start_ns, step.dur_ns) for step in rank.steps]
        for call in rank.calls:
            last = lasts.get(call, call)
            if waiting_ns := call.dur_ns - last.dur_ns:
                name = f"waiting for rank {last.rank}"
                spans.append((name, Kind.OTHER, call.start_ns, waiting_ns))
            spans.append((call.name, Kind.COLLECTIVE, call.start_ns + waiting_ns, last.dur_ns))
        trace.events += [
            Event(name, kind, lane, start_ns - rank.clock_ahead_ns, dur_ns)
            for name, kind, start_ns, dur_ns in spans
        ]
    return trace


def _us(time_ns: int | None) -> float | None:
    return None if time_ns is None else time_ns / 1000


def _time(time_ns: int | None) -> str:
    return "-" if time_ns is None else format_us(time_ns / 1000)
