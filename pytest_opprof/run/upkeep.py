"""Keeps the baselines in step with the tests: updates, pruning, and tests that were renamed."""

from __future__ import annotations

import difflib
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pytest
from msgspec import Struct
from msgspec.structs import replace

from pytest_opprof.baselines.folder import WORK_ONLY_FOLDER, Store, Stored
from pytest_opprof.baselines.format import as_work_only, for_baseline
from pytest_opprof.baselines.matching import is_comparable, merge
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.result import Result
from pytest_opprof.judge.work_gate import compare_work, same_work
from pytest_opprof.model.record import Record
from pytest_opprof.model.units import plural
from pytest_opprof.model.work import Work
from pytest_opprof.run.outcome import Outcome, stable_id


def update_baselines(store: Store, outcome: Outcome, code: str | None, *, prune: bool) -> None:
    """`code` is the digest of the project's files. With `prune`, measurements that are gone go."""
    entries = outcome.entries
    measured = [
        replace(entry.record, code=code) for entry in entries if entry.record and entry.result.work
    ]
    # Where a measurement went wrong, the test may not have reached all the others.
    complete = measured if prune and len(measured) == len(entries) else []
    stored = store.load(outcome.test)
    for machine in dict.fromkeys([*(entry.machine for entry in entries), WORK_ONLY_FOLDER]):
        old = stored.get(machine, Stored()).records
        storing = [entry for entry in entries if entry.store and entry.machine == machine]
        fresh = [
            for_baseline(replace(entry.record, code=code)) for entry in storing if entry.record
        ]
        records = merge(old, [*fresh, *_refreshed_work_only(old, measured)], complete)
        if fresh or len(records) != len(old) or any(record not in old for record in records):
            store.save(machine, outcome.test, records)
        for entry in storing:
            entry.result.stored = True


def _refreshed_work_only(old: Sequence[Record], measured: Sequence[Record]) -> list[Record]:
    """A work-only check prefers these records, so a timed update must not leave them behind."""
    return [
        replace(as_work_only(new), conditions=record.conditions)
        for record in old
        for new in measured
        if record.conditions.work_only and not new.conditions.work_only
        if is_comparable(record, new)
        if not all(
            same_work(record.work_of(n), new.work_of(n)) for n in range(new.conditions.ranks)
        )
        or new.environment.software_changes(record.environment)
    ]


_OUTPUT_KEY = "opprof_collection"
_FILTERS = {"keyword": "-k", "markexpr": "-m", "deselect": "--deselect", "lf": "--lf"}


class Collected(Struct):
    tests: set[str] = set()
    files: set[str] = set()  # collected whole: not skipped, ignored or broken
    errors: int = 0
    benchmarks: int = 0  # tests that ask for pytest-benchmark's fixture


class CollectedTests:
    """Notes what exists, in whichever process collects."""

    def __init__(self) -> None:
        self.collected: Collected | None = None
        self._seen = Collected()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._seen.tests.add(stable_id(item))
        self._seen.benchmarks += "benchmark" in getattr(item, "fixturenames", ())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._seen.errors += report.failed
        if report.passed:
            self._seen.files.add(report.nodeid)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = self._seen
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_OUTPUT_KEY] = msgspec.msgpack.encode(self._seen)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if data := getattr(node, "workeroutput", {}).get(_OUTPUT_KEY):
            errors = self._seen.errors
            self.collected = msgspec.msgpack.decode(data, type=Collected)
            self.collected.errors += errors
        else:
            self._seen.errors += 1
            self.collected = None


def selection(config: pytest.Config) -> str | None:
    """How the command leaves tests out, if it does."""
    for option, flag in _FILTERS.items():
        if getattr(config.option, option, None):
            return f"{flag} selects only some tests"
    return "only some tests were named" if any("::" in arg for arg in config.args) else None


class Pruner:
    def __init__(
        self,
        config: pytest.Config,
        store: Store,
        collection: CollectedTests,
        own_machines: Callable[[], Collection[str]],
        used_devices: Collection[str],
    ) -> None:
        self._used_devices = used_devices
        self._config = config
        self._store = store
        self._collection = collection
        self._own_machines = own_machines
        self._lines: list[str] = []

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        collected = self._collection.collected
        if (why := self._obstacle(session, collected)) or collected is None:
            self._lines.append(f"opprof: nothing was pruned, because {why}")
            return
        functions = {test.partition("[")[0] for test in collected.tests}
        own_machines = self._own_machines()
        # Editors collect in the background, and people take it for a dry run.
        dry_run = self._config.option.collectonly
        pruned, verb = 0, "would prune" if dry_run else "pruned"
        for machine, test in list(self._store.tests()):
            if test in collected.tests or not self._was_searched(test, collected):
                continue
            # Parameters often depend on the hardware, so another machine's may be right for it.
            if machine not in own_machines and test.partition("[")[0] in functions:
                continue
            if self._may_need_another_device(machine, test):
                self._lines.append(f"kept {self._store.show(machine, test)}: its device is unused")
                continue
            try:
                if not dry_run:
                    self._store.delete(machine, test)
            except OSError as error:
                self._lines.append(f"ERROR: could not prune {error.filename}: {error.strerror}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            else:
                pruned += 1
                self._lines.append(f"{verb} {self._store.show(machine, test)}")
        self._lines.append(f"opprof: {verb} {plural(pruned, 'baseline')}")

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines:
            terminalreporter.write_line(line)

    def _obstacle(self, session: pytest.Session, collected: Collected | None) -> str | None:
        if why := selection(self._config):
            return why
        if collected is None or collected.errors:
            return "collection had errors, or a worker crashed"
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return "the run was cut short or found no tests"
        return None

    def _may_need_another_device(self, machine: str, test: str) -> bool:
        """A test is often defined only where its device is present."""
        stored = self._store.load(test).get(machine)
        devices = {record.conditions.device for record in stored.records} if stored else set()
        has_file = (self._config.rootpath / test.partition("::")[0]).exists()
        return has_file and not devices <= {"cpu", *self._used_devices}

    def _was_searched(self, test: str, collected: Collected) -> bool:
        file = test.partition("::")[0]
        path = self._config.rootpath / file
        if path.exists():
            return file in collected.files
        here = self._config.invocation_params.dir
        return any(
            path.resolve().is_relative_to(Path(here, a).resolve()) for a in self._config.args
        )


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
    new = [result for result in results if result.work and result.baseline_work is None][
        :_MOST_RESULTS
    ]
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
