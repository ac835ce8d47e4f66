"""Finds the baseline that a new test probably had, before it was renamed or moved."""

from __future__ import annotations

import difflib
import posixpath
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.work_gate import compare_work
from pytest_opprof.model.work import Work
from pytest_opprof.runner.controller.prune import Collected
from pytest_opprof.store.folder import Store

_MOST_RESULTS = 50  # each is held against every orphan, and a reader has the idea by then
# Of 2: equal ids or equal operators alone are nearly enough, and a little of both is not.
_LEAST_LIKENESS = 1.1


class _Orphan(NamedTuple):
    test: str
    machines: list[str]
    work: dict[str | None, Work]  # by measurement


def point_at_orphans(
    results: Sequence[Result], store: Store, collected: Collected, config: pytest.Config
) -> None:
    new = [one for one in results if one.work and one.baseline_work is None][:_MOST_RESULTS]
    orphans = _find_orphans(store, collected, config) if new else []
    scored = [
        (_likeness(result, result.work, orphan), number, orphan)
        for number, result in enumerate(new)
        for orphan in orphans
        if result.work and result.name in orphan.work
    ]
    taken: set[str] = set()
    for likeness, number, orphan in sorted(scored, key=lambda one: -one[0]):
        result = new[number]
        if likeness >= _LEAST_LIKENESS and taken.isdisjoint({orphan.test, result.test}):
            taken |= {orphan.test, result.test}
            result.renamed = _describe(result, orphan, store)


def _find_orphans(store: Store, collected: Collected, config: pytest.Config) -> list[_Orphan]:
    named = {
        Path(config.invocation_params.dir, a.partition("::")[0]) for a in config.args if "::" in a
    }
    orphans = []
    for test in dict.fromkeys(test for _, test in store.tests(but=collected.tests)):
        file, _, name = test.partition("::")
        if (path := config.rootpath / file).is_file():
            source = path.read_text(errors="replace")
            words = name.partition("[")[0].split("::")
            defined = all(re.search(rf"\b{re.escape(word)}\b", source) for word in words)
            if defined and (file not in collected.files or path in named):
                continue  # this run did not look for it
        stored = store.load(test)
        work = {record.name: record.work for one in stored.values() for record in one.records}
        orphans.append(_Orphan(test, list(stored), work))
    return orphans


def _likeness(result: Result, work: Work, orphan: _Orphan) -> float:
    ours, theirs = ({row.name for row in one.ops} for one in (work, orphan.work[result.name]))
    operators = len(ours & theirs) / len(ours | theirs) if ours | theirs else 1.0
    (file, _, name), (old_file, _, old_name) = (
        t.partition("::") for t in (result.test, orphan.test)
    )
    names = 1.0 if name == old_name else difflib.SequenceMatcher(None, name, old_name).ratio() - 0.3
    return operators + names + 0.2 * (file == old_file or name == old_name)


def _describe(result: Result, orphan: _Orphan, store: Store) -> str:
    assert result.work is not None
    grown = [check.reason for check in compare_work(orphan.work[result.name], result.work, Rules())]
    commands = []
    for machine in orphan.machines:
        old, new = store.show(machine, orphan.test), store.show(machine, result.test)
        if not store.path(machine, result.test).parent.is_dir():
            commands.append(shlex.join(["mkdir", "-p", "--", posixpath.dirname(new)]))
        commands.append(shlex.join(["mv", "--", old, new]))
    since = f", and has regressed since: {'; '.join(grown)}" if grown else ""
    return f"was probably {orphan.test}{since}. To carry its baseline over: {' && '.join(commands)}"
