"""A bisection's progress and its findings, in words and as JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from itertools import groupby

import msgspec

from pytest_opprof.history.bisect.readings import Answer, Findings, Question, Unresolved
from pytest_opprof.model.metrics import METRICS
from pytest_opprof.model.units import format_change, format_metric, plural, printable

Subject = Callable[[str], str]


def describe_question(question: Question, subject: Subject) -> str:
    verb = {"verdict": "judging", "pair": "timing", "time": "timing", "count": "counting"}[
        question.effort
    ]
    title = textwrap.shorten(subject(question.new), 40, placeholder="...")
    against = f" against {question.old[:10]}" if question.old else ""
    again = ", again" * bool(question.repeat)
    return printable(f"{verb} {question.new[:10]} ({title}){against}{again}")


def describe_answer(question: Question, answer: Answer, followed: str | None) -> str:
    """`followed` is the count that the search is most likely steering by."""
    readings = [reading for reading in answer.readings if reading.counts]
    if not readings:
        return printable(f"does not run: {answer.trouble or 'it lacks the measurement'}")
    if len(readings) > 1:
        regressed = sum(bool(reading.grown) for reading in readings)
        count = plural(len(readings), "measurement")
        return f"{regressed} of {count} regressed" if question.effort == "verdict" else count
    (reading,) = readings
    if question.effort == "count":
        name = followed if followed in reading.counts else "kernel_count"
        return f"{METRICS[name].words} {format_metric(name, reading.counts.get(name, 0))}"
    metric = reading.grown[0] if reading.grown else "time_us"
    figure = _describe_change(metric, reading.change(metric))
    if not (reading.grown or reading.log_ratios):
        return reading.verdict
    return f"{reading.verdict}, {figure}" if question.effort == "verdict" else figure


def to_text(findings: Findings, subject: Subject) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(findings, subject))


def _lines(findings: Findings, subject: Subject) -> Iterator[str]:
    for commit, same in groupby(findings.culprits, key=lambda one: one.commit):
        culprits = list(same)
        yield f"culprit: {commit[:10]} {subject(commit)}"
        if merge := culprits[0].merged_by:
            yield f"  merged by {merge[:10]} {subject(merge)}"
        for culprit in culprits:
            yield f"  {culprit.reading.key}, against the parent {culprit.parent[:10]}:"
            yield from (f"    {line}" for line in culprit.reading.lines)
        yield ""
    for part in findings.unresolved:
        yield _describe_unresolved(part, findings)
        yield from (f"  {commit[:10]} {subject(commit)}" for commit in part.candidates)
        yield ""
    for commit, why in findings.skipped.items():
        yield f"skipped {commit[:10]}, which does not run: {why}"
    yield from (f"note: {note}" for note in findings.notes)
    if not findings.regressed:
        ends = f"from {findings.good[:10]} to {findings.bad[:10]}"
        judged = plural(findings.measurements - findings.unjudged, "measurement")
        rest = f"; {findings.unjudged} COULD NOT BE JUDGED" * bool(findings.unjudged)
        yield f"no regression {ends}, in {judged}{rest}"


def _describe_unresolved(part: Unresolved, findings: Findings) -> str:
    change = _describe_change(part.metric, part.change)
    if part.kind == "skipped":
        return f"{part.key}: {change} came with one of these, of which only the last runs:"
    besides = any(culprit.reading.key == part.key for culprit in findings.culprits)
    return (
        f"gradual: {part.key}: {'a further ' * besides}{change} from {part.old[:10]} to "
        f"{part.new[:10]}, and no {'other ' * besides}commit exceeds the tolerance by itself"
    )


def _describe_change(metric: str, change: float | None) -> str:
    return f"{METRICS[metric].words} {'grew' if change is None else format_change(change)}"


def to_json(findings: Findings, subject: Subject) -> bytes:
    culprits = [
        {
            "commit": culprit.commit,
            "subject": subject(culprit.commit),
            "parent": culprit.parent,
            "merged_by": culprit.merged_by,
            **culprit.reading.key._asdict(),
            "metric": culprit.metric,
            "change": culprit.reading.change(culprit.metric),
            "op": culprit.reading.op,
            "source": culprit.reading.source,
            "explanation": culprit.reading.lines,
        }
        for culprit in findings.culprits
    ]
    unresolved = [
        {
            "kind": unresolved.kind,
            **unresolved.key._asdict(),
            "metric": unresolved.metric,
            "change": unresolved.change,
            "candidates": unresolved.candidates,
        }
        for unresolved in findings.unresolved
    ]
    document = {
        "format": 1,
        "good": findings.good,
        "bad": findings.bad,
        "culprits": culprits,
        "unresolved": unresolved,
        "skipped": [{"commit": one, "reason": why} for one, why in findings.skipped.items()],
        "notes": findings.notes,
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
