"""What the baselines in the work tree accept, compared with those of a commit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from pytest_opprof.baselines.folder import baseline_path
from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode
from pytest_opprof.causes.diagnosis import describe_additions, diagnose
from pytest_opprof.history.commits import files_at, read_blobs
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.work_gate import compare_work, describe_work, same_work
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.record import Conditions, Record
from pytest_opprof.model.timing import median_us
from pytest_opprof.model.units import format_change, format_metric, format_us, name_ranks, printable
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import git
from pytest_opprof.report.markdown import code_block, code_span
from pytest_opprof.report.message import describe_culprit

Kind = Literal["more work", "slower", "removed", "changed", "less work", "faster", "renamed", "new"]
WORST_FIRST: tuple[Kind, ...] = get_args(Kind)
_SHOWN_CULPRITS = 3


class _Key(NamedTuple):
    machine: str
    test: str
    name: str | None
    conditions: Conditions

    @property
    def label(self) -> str:
        return self.test if self.name is None else f"{self.test} ({self.name})"


@dataclass(frozen=True)
class Change:
    kind: Kind
    label: str
    where: str  # the machine and the conditions
    lines: list[str]  # the first is the summary
    timed: bool = False  # it sets two stored times against each other


@dataclass
class Changes:
    changes: list[Change] = field(default_factory=list)
    files: int = 0  # on either side
    errors: list[str] = field(default_factory=list)  # of the work tree's files
    notes: list[str] = field(default_factory=list)


def find_changes(clone: Clone, folder: str, commit: str) -> Changes:
    top = clone.root
    blobs = {p: blob for p, blob in files_at(clone, commit, folder).items() if p.endswith(".json")}
    clone.fetch_files(commit, blobs.values())
    then = dict(zip(blobs, read_blobs(clone, list(blobs.values())), strict=True))
    paths = sorted(path for path in (top / folder).rglob("*.json") if path.is_file())
    now = {path.relative_to(top).as_posix(): path.read_bytes() for path in paths}
    found = Changes(files=len(then.keys() | now.keys()))
    differing = {path for path in then.keys() | now.keys() if then.get(path) != now.get(path)}

    new, damaged = _records(folder, {path: now[path] for path in differing & now.keys()})
    readable = (differing & then.keys()) - damaged.keys()  # or it would pass for removed
    old, damaged_then = _records(folder, {path: then[path] for path in readable})
    found.errors = [f"{path} {why}" for path, why in damaged.items()]
    found.notes = [f"at {commit[:10]}, {path} {why}" for path, why in damaged_then.items()]
    gating = _gating(clone, folder, commit, then, [key for key in new if key not in old])
    changes = [*_kept(old, new), *_came_and_went(old, new, gating)]
    found.changes = sorted(
        changes, key=lambda change: (WORST_FIRST.index(change.kind), change.label)
    )
    return found


def _gating(
    clone: Clone, folder: str, commit: str, files: Mapping[str, bytes], added: list[_Key]
) -> dict[_Key, tuple[str, Record]]:
    """For a machine's first baseline, the other machine's that was committed last."""
    found = {}
    for key in added:
        rivals = [path for path in files if path.endswith(f"/{baseline_path(key.test)}")]
        dates = {p: int(git(clone, "log", "-1", "--format=%ct", commit, "--", p)) for p in rivals}
        for path in sorted(rivals, key=dates.__getitem__):
            for other, record in _records(folder, {path: files[path]})[0].items():
                if other.machine != key.machine and other[2:] == key[2:]:
                    found[key] = other.machine, record
    return found


def _against_other_machine(key: _Key, machine: str, old: Record, new: Record) -> Change:
    change = _compare(key, replace(old, samples=[]), replace(new, samples=[]))
    kind: Kind = "new" if change.kind == "changed" else change.kind
    accepted = new.accepted_change
    lines = [f"gates in place of the baseline of {machine}", *change.lines]
    if accepted is not None:
        lines.insert(1, f"time {format_change(accepted)}, in turns with the old code")
        is_slower = accepted > (METRICS["time_us"].tolerance or 0)
        kind = "slower" if is_slower and kind != "more work" else kind
    elif new.samples and new.code != old.code:
        lines.insert(1, "its code differs from that baseline's, and its time was not compared")
        kind = "changed" if kind == "new" else kind
    return Change(kind, key.label, _where(key), lines)


def _records(folder: str, files: Mapping[str, bytes]) -> tuple[dict[_Key, Record], dict[str, str]]:
    records, damaged = {}, {}
    for path, data in sorted(files.items()):
        try:
            baseline = decode(data)
        except (CorruptBaseline, NewerBaseline) as error:
            damaged[path] = str(error)
            continue
        machine = Path(path).relative_to(folder).parts[0]
        for record in baseline.measurements:
            records[_Key(machine, baseline.test, record.name, record.conditions)] = record
    return records, damaged


def _kept(old: Mapping[_Key, Record], new: Mapping[_Key, Record]) -> Iterator[Change]:
    for key in filter(old.__contains__, new):
        if replace(old[key], code=new[key].code) != new[key]:  # format 2 had one for all
            yield _compare(key, old[key], new[key])


def _compare(key: _Key, old: Record, new: Record) -> Change:
    """By the rank whose change is worst."""
    ranks: dict[tuple[int, int], list[int]] = {}
    for rank in range(new.conditions.ranks):
        ranks.setdefault((id(old.work_of(rank)), id(new.work_of(rank))), []).append(rank)
    changes = []
    for some in ranks.values():
        before, after = (replace(record, work=record.work_of(some[0])) for record in (old, new))
        change, same = _compare_rank(key, before, after), same_work(before.work, after.work)
        if len(ranks) > 1 and not same:
            change.lines[0] = f"on {name_ranks(some)}, {change.lines[0]}"
        changes.append((WORST_FIRST.index(change.kind), same, change))
    return min(changes, key=lambda change: change[:2])[2]


def _compare_rank(key: _Key, old: Record, new: Record) -> Change:
    grown = compare_work(old.work, new.work, Rules())
    was_us, now_us = _time_us(old), _time_us(new)
    change = now_us / was_us - 1 if was_us and now_us else 0.0
    tolerance = METRICS["time_us"].tolerance or 0
    kind: Kind = "changed"
    if grown or change > tolerance:
        kind = "more work" if grown else "slower"
    elif compare_work(new.work, old.work, Rules()):
        kind = "less work"
    elif change < -tolerance:
        kind = "faster"

    metric = grown[0].metric if grown else None
    lines = [
        *(check.reason for check in grown[:1]),
        *describe_work(old.work, new.work, but=[metric]),
    ]
    if was_us and now_us:
        time = f"time {format_us(was_us)} -> {format_us(now_us)} ({format_change(change)})"
        lines.insert(0 if kind in ("slower", "faster") else len(lines), time)
    elif was_us or now_us:
        lines.append(f"a time is now stored: {format_us(now_us)}" if now_us else "its time is gone")
    if grown:
        diagnosis = diagnose(old.work.without_times(), new.work.without_times(), metric, 0.0)
        culprits = diagnosis.culprits[:_SHOWN_CULPRITS]
        lines += [*diagnosis.causes, *map(describe_culprit, culprits)]
    else:
        lines += describe_additions(old.work, new.work)
    before, after = old.environment, new.environment
    if others := after.hardware_changes(before) + after.software_changes(before):
        lines.append("; ".join(others))
    summary = lines or ["recorded again, with the same counts"]
    return Change(kind, key.label, _where(key), summary, timed=bool(was_us and now_us))


def _came_and_went(
    old: Mapping[_Key, Record],
    new: Mapping[_Key, Record],
    gating: Mapping[_Key, tuple[str, Record]],
) -> Iterator[Change]:
    gone = [key for key in old if key not in new]
    for key in (key for key in new if key not in old):
        alike = [
            one
            for one in gone
            if (one.machine, one.conditions) == (key.machine, key.conditions)
            and new[key].work.ops  # steps without operators all look alike
            and same_work(old[one].work, new[key].work)
        ]
        if len(alike) == 1:
            gone.remove(alike[0])
            both = _compare(key, old[alike[0]], new[key])
            kind: Kind = "renamed" if both.kind == "changed" else both.kind
            says_more = both.timed or kind != "renamed"
            lines = [f"probably was {alike[0].label}", *(both.lines if says_more else ())]
            yield Change(kind, key.label, _where(key), lines, both.timed)
        elif key in gating:
            yield _against_other_machine(key, *gating[key], new[key])
        else:
            yield Change("new", key.label, _where(key), [_figures(new[key])])
    for key in gone:
        yield Change("removed", key.label, _where(key), [f"it held {_figures(old[key])}"])


def _figures(record: Record) -> str:
    figures = {name: record.work.median(name) for name in ("flops", "peak_bytes")}
    return ", ".join(
        f"{METRICS[name].words} {format_metric(name, value)}"
        for name, value in {"time_us": _time_us(record), **figures}.items()
        if value is not None
    )


def _time_us(record: Record) -> float | None:
    return median_us(record.samples, "time_us") if record.samples else None


def _where(key: _Key) -> str:
    return f"{key.machine}: {key.conditions}"


_MOST_CHARS = 60_000  # GitHub refuses a comment of more than 65,536
_ABOUT_TIME = (
    "The two stored times were recorded at different moments, so on a shared machine they can "
    "differ by noise alone. `pytest --opprof-against` compares time closely."
)


def to_text(found: Changes, ref: str) -> str:
    lines = [f"baselines, compared with {ref}: {_counts(found)}"]
    for change in found.changes:
        lines += ["", f"{change.kind}: {change.label}  [{change.where}]"]
        lines += [f"  {line}" for line in change.lines]
    remarks = [*(f"cannot be read: {error}" for error in found.errors), *found.notes]
    remarks += [_ABOUT_TIME] * any(one.timed for one in found.changes)
    lines += [""] * bool(remarks) + remarks
    return "".join(f"{printable(line)}\n" for line in lines)


def to_markdown(found: Changes, ref: str) -> str:
    parts = [f"**Cannot be read:** {code_span(error)}\n\n" for error in found.errors]
    parts += [f"{code_span(note)}\n\n" for note in found.notes]
    for change in found.changes:
        title = f"**{change.kind}** {code_span(change.label)} in {code_span(change.where)}"
        parts.append(title + code_block("text", "\n".join(map(printable, change.lines))))
    text = f"### opprof: baselines, compared with {code_span(ref)}: {_counts(found)}\n\n"
    for number, part in enumerate(parts):
        if len(text) + len(part) > _MOST_CHARS:
            text += f"`opprof changes` lists {len(parts) - number} more.\n\n"
            break
        text += part
    return text + f"{_ABOUT_TIME}\n" * any(one.timed for one in found.changes)


def _counts(found: Changes) -> str:
    kinds = Counter[str](change.kind for change in found.changes) + Counter(
        unreadable=len(found.errors)
    )
    words = {"more work": "with more work", "less work": "with less work"}
    return ", ".join(f"{n} {words.get(kind, kind)}" for kind, n in kinds.items()) or "no change"
