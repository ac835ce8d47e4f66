"""`opprof summary`, as text and as JSON. The JSON keys are a promise."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from pytest_opprof.lanes.stragglers import Job
from pytest_opprof.lanes.swimlanes import LaneUse, describe_cores, total_by_cause_ns
from pytest_opprof.lanes.totals import Summary
from pytest_opprof.model.headroom import Headroom
from pytest_opprof.model.units import format_flops, format_us, plural, printable
from pytest_opprof.report.headroom_text import to_entry
from pytest_opprof.report.job_tables import (
    COLLECTIVE_TITLES,
    RANK_TITLES,
    collective_cells,
    describe_straggler,
    job_keys,
    job_notes,
    rank_cells,
)
from pytest_opprof.traces.intervals import length_ns, span_ns, union

_MOST_ROWS = 12
_LANE_TITLES = (
    "tasks",
    "busy",
    "used",
    "idle: host late",
    "other lane",
    "launch gap",
    "unknown",
    "lane",
)


def to_json(summary: Summary, headroom: Headroom | None = None, job: Job | None = None) -> bytes:
    """With a `job`, the summary is that of its slowest rank."""
    known = summary.kernel_ns is not None
    overlap = summary.swimlanes and msgspec.structs.asdict(summary.swimlanes.overlap)
    cores = summary.swimlanes if summary.trace.lanes_are_cores else None
    document = {
        "format": 1,
        "device": summary.trace.device,
        "device_model": summary.trace.device_model or None,
        "kernel_count": summary.kernel_count,
        "kernel_time_us": _us(summary.kernel_ns),
        "busy_us": _us(summary.busy_ns),
        "idle_us": _us(summary.idle_ns),
        "end_to_end_us": _us(summary.swimlanes.end_to_end_ns) if summary.swimlanes else None,
        "utilisation": round(cores.utilisation, 6) if cores else None,
        "flops": summary.flops,
        "uncounted": summary.uncounted,
        "overlap": overlap and {f"{key[:-3]}_us": _us(ns) for key, ns in overlap.items()},
        "steps": [
            {
                "name": step.name,
                "kernel_count": step.calls,
                "kernel_time_us": _us(step.time_ns) if known else None,
            }
            for step in summary.steps
        ],
        "kernels": [
            {"name": total.name, "calls": total.calls, "time_us": _us(total.time_ns)}
            | ({"collective": True} if total.name in summary.collectives else {})
            for total in summary.kernels
        ],
        "operators": [
            {
                "name": operator_total.name,
                "calls": operator_total.calls,
                "self_us": _us(operator_total.self_ns),
                "time_us": _us(operator_total.total_ns),
            }
            for operator_total in summary.operators
        ],
        "lanes": [_lane(use) for use in _lanes(summary)],
        "findings": summary.findings,
        "notes": job_notes(job) if job else summary.notes,
        "headroom": to_entry(headroom),
        "rank": job.slowest.number if job else None,
        **job_keys(job),
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def to_text(summary: Summary, job: Job | None = None) -> str:
    lines = [*(_job_lines(job) if job else ()), *_lines(summary)]
    for note in job_notes(job) if job else summary.notes:
        lines += textwrap.wrap(note, 99, initial_indent="note: ", subsequent_indent="  ")
    return "".join(f"{printable(line)}\n" for line in lines)


def _us(time_ns: int | None) -> float | None:
    return None if time_ns is None else time_ns / 1000


def _time(time_ns: int | None) -> str:
    return "unknown" if time_ns is None else format_us(time_ns / 1000)


def _lanes(summary: Summary) -> list[LaneUse]:
    """The device's lanes, or the host's if there is no device."""
    if summary.swimlanes:
        return summary.swimlanes.lanes
    trace, by_lane = summary.trace, defaultdict(list)
    for event in trace.events:
        by_lane[event.lane].append(event)
    whole_ns = span_ns(trace.events) or 1
    return [
        LaneUse(trace.lanes[lane], own, busy_ns := length_ns(union(own)), busy_ns / whole_ns, [])
        for lane, own in sorted(by_lane.items())
    ]


def _lane(use: LaneUse) -> dict[str, Any]:
    causes_ns = total_by_cause_ns(use.bubbles)
    return {
        "process": use.lane.process,
        "name": use.lane.name,
        "on_device": use.lane.on_device,
        "tasks": len(use.work),
        "busy_us": _us(use.busy_ns),
        "utilisation": round(use.utilisation, 6),
        "bubbles": len(use.bubbles),
        "bubble_us": {cause.value: _us(time_ns) for cause, time_ns in causes_ns.items()},
    }


def _job_lines(job: Job) -> Iterator[str]:
    yield from textwrap.wrap(f"{len(job.ranks)} ranks. {describe_straggler(job)}", 99)
    yield from _table(RANK_TITLES, rank_cells(job))
    yield from _table(COLLECTIVE_TITLES, collective_cells(job))
    yield ""
    yield f"Rank {job.slowest.number}, the slowest, in detail ({job.slowest.file}):"


def _lines(summary: Summary) -> Iterator[str]:
    trace = summary.trace
    device = ", ".join(filter(None, (trace.device, trace.device_model)))
    totals = f"{plural(summary.kernel_count, 'kernel')} in {_time(summary.kernel_ns)}"
    if summary.busy_ns is not None:
        totals += f"; busy {_time(summary.busy_ns)}, idle {_time(summary.idle_ns)}"
    elif trace.device == "cpu":
        totals = f"{plural(len(trace.events), 'event')} over {_time(span_ns(trace.events))}"
    elif summary.kernel_ns is None:
        totals = "no kernels recorded"
    yield f"{device}: {totals}"
    if summary.swimlanes:
        if summary.swimlanes.are_cores:
            yield describe_cores(summary.swimlanes)
        overlap = summary.swimlanes.overlap
        yield f"compute {_time(overlap.compute_ns)}" + "".join(
            f"; {what} {_time(all_ns)}, of which {_time(exposed_ns)} not hidden by compute"
            for what, all_ns, exposed_ns in (
                ("copies", overlap.copy_ns, overlap.exposed_copy_ns),
                ("communication", overlap.communication_ns, overlap.exposed_communication_ns),
            )
            if all_ns
        )
    if summary.flops:
        left_out = f", leaving out {', '.join(summary.uncounted)}" if summary.uncounted else ""
        yield from textwrap.wrap(
            f"{format_flops(summary.flops)} from recorded shapes, in the whole trace{left_out}", 99
        )
    for title, rows in (("step", summary.steps), ("kernel", summary.kernels)):
        if summary.kernel_count:
            cells = [(str(total.calls), _time(total.time_ns), total.name) for total in rows]
            yield from _table(("kernels" if title == "step" else "calls", "time", title), cells)
    if summary.collectives:
        yield "The totals for kernels and busy time leave out the hcom_* collectives."
    all_ns = sum(operator_total.self_ns for operator_total in summary.operators) or 1
    yield from _table(
        ("calls", "own time", "share", "with inner", "operator"),
        [
            (
                str(operator_total.calls),
                _time(operator_total.self_ns),
                f"{operator_total.self_ns / all_ns:.0%}",
                _time(operator_total.total_ns),
                operator_total.name,
            )
            for operator_total in summary.operators
        ],
    )
    yield from _table(_LANE_TITLES, [_lane_cells(use) for use in _lanes(summary)])
    yield ""
    for finding in summary.findings:
        text = f"{finding.text} {finding.remedy}"
        yield from textwrap.wrap(text, 99, initial_indent="* ", subsequent_indent="  ")
    if summary.swimlanes and not summary.findings:
        yield "No findings."


def _lane_cells(use: LaneUse) -> tuple[str, ...]:
    causes = (_time(ns) if ns else "-" for ns in total_by_cause_ns(use.bubbles).values())
    return str(len(use.work)), _time(use.busy_ns), f"{use.utilisation:.0%}", *causes, use.lane.title


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The last column is a name. A column of dashes is left out."""
    if not rows:
        return
    shown = [header, *rows[:_MOST_ROWS]]
    columns = [n for n in range(len(header) - 1) if any(row[n] != "-" for row in shown[1:])]
    widths = {n: max(len(row[n]) for row in shown) for n in columns}
    yield ""
    for row in shown:
        line = "  ".join([*(row[n].rjust(width) for n, width in widths.items()), row[-1]])
        yield line if len(line) < 100 else f"{line[:96]}..."
    if len(rows) > _MOST_ROWS:
        yield f"... and {len(rows) - _MOST_ROWS} more (--json lists them)"
