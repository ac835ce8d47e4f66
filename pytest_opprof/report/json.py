"""Results for programs. These keys are a promise: add to them, and never change one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.judge.result import Result
from pytest_opprof.model.metrics import COUNTS, REGION, STREAM_TIMES
from pytest_opprof.model.units import natural_order
from pytest_opprof.report import headroom_text

FORMAT = 1


def to_json(
    results: Sequence[Result], incomplete: str | None = None, origin: Mapping[str, str] = {}
) -> bytes:
    ordered = sorted(results, key=lambda r: (natural_order(r.test), natural_order(r.name or "")))
    document = {
        "format": FORMAT,
        "complete": incomplete is None,
        **{key: origin.get(key) for key in ("commit", "branch", "commit_date", "date")},
        "results": list(map(_entry, ordered)),
    }
    # msgspec writes null for NaN and infinity.
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def junit_properties(result: Result) -> list[tuple[str, object]]:
    prefix = "opprof" if result.name is None else f"opprof_{result.name}"
    entry = _entry(result)
    keys = (
        "verdict",
        "time_us",
        "baseline_us",
        "change",
        "items_per_s",
        "flops",
        "peak_bytes",
        "total_bytes",
    )
    return [(f"{prefix}_{key}", entry[key]) for key in keys if entry[key] is not None]


def _entry(result: Result) -> dict[str, Any]:
    work = result.work
    return {
        "test": result.test,
        "name": result.name,
        "device": result.device,
        "machine": result.machine,
        "verdict": result.verdict,
        "metric": result.metric,
        "reason": result.reason,
        "causes": result.causes,
        "notes": [*result.all_notes, *filter(None, [result.renamed])],
        "fails": result.fails,
        "stored": result.stored,
        "compared_with": result.compared_with,
        "baseline_commit": result.baseline_commit,
        "base_at_fault": result.base_commit,
        "processes": result.processes,
        "budgets": result.budgets,
        "time_us": result.time_us,
        "baseline_us": result.baseline_us,
        "change": result.change,
        "change_interval": result.change_interval,
        "wall_us": result.wall_us,
        "baseline_wall_us": result.baseline_wall_us,
        "mean_us": result.mean_us,
        "baseline_mean_us": result.baseline_mean_us,
        **_parts(result),
        "items": result.items,
        "items_per_s": result.items_per_s,
        "growth": result.growth or None,
        "speedup": result.speedup,
        "speedup_interval": result.speedup_interval,
        **{name: work.median(name) if work else None for name in COUNTS},
        **_compile_times(result),
        "bytes_by_kind": (work.bytes_by_kind or None) if work else None,
        "flops_per_s": result.flops_per_s,
        "uncounted": work.uncounted if work else None,
        "culprits": [_culprit(culprit) for culprit in result.culprits],
        "share_explained": result.share_explained,
        "edits": result.edits,
        "holders": work.holders if work else None,
        "headroom": headroom_text.to_entry(result.headroom),
    }


def _parts(result: Result) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for metric in ("first_call_us", *STREAM_TIMES):
        part = result.part(metric)
        keys |= {metric: part and part.time_us, f"baseline_{metric}": part and part.baseline_us}
    keys["first_call_us"] = keys["first_call_us"] or result.first_call_us
    keys["regions"] = [
        {"name": part.metric.removeprefix(REGION)}
        | {key: value for key, value in msgspec.structs.asdict(part).items() if key != "metric"}
        for part in result.parts
        if part.metric.startswith(REGION)
    ]
    return keys


def _compile_times(result: Result) -> dict[str, Any]:
    work, old = result.work, result.baseline_work
    now, was = work and work.typical_compile, work and old and old.compile_like(work)
    return {
        "compile_us": now and now.total_us,
        "compile_stages": now,
        "baseline_compile_us": was and was.total_us,
        "fused_kernels": [
            {"name": row.name, "lines": [line._asdict() for line in row.fused]}
            for row in (work.ops if work else ())
            if row.compiled == "generated"
        ],
    }


def _culprit(culprit: Culprit) -> dict[str, Any]:
    calls = round(culprit.delta("calls"), 2)
    return {
        "op": culprit.row.name,
        "delta_us": round(culprit.clear_delta_us, 1) if culprit.is_timed else None,
        "delta_calls": int(calls) if calls.is_integer() else calls,
        "delta_bytes": int(culprit.delta("allocated_bytes") or culprit.delta("message_bytes")),
        "source": culprit.row.source or None,
        "module": culprit.row.module or None,
        "library_source": culprit.row.library.source if culprit.row.library else None,
        "path": [
            f"{frame.function} at {frame.source}" for frame in culprit.row.path if frame.source
        ],
        "changed_arguments": culprit.changed_arguments,
        "delta_python_calls": int(culprit.delta("python_calls")),
    }
