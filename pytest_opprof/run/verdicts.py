"""Each measurement's way to a verdict: its rules, what it is compared with, and its entry."""

from __future__ import annotations

import functools
import os
import shlex
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_opprof.baselines.folder import WORK_ONLY_FOLDER
from pytest_opprof.baselines.machine import machine_key
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.verdict import Decision
from pytest_opprof.marker import is_perf_test, options_for
from pytest_opprof.oldcode.against import check_other_side
from pytest_opprof.oldcode.cache import announcer, clone_at, pytest_cache
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError, git, is_shallow, own_environment
from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.oldcode.installed import Packages, find_copies, find_stale_file, stale_copy_notes
from pytest_opprof.oldcode.native import Build
from pytest_opprof.oldcode.side import Side
from pytest_opprof.options import Settings, show_path
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.replicas.launch import describe_interpreter, describe_start, for_pairs, launch_in
from pytest_opprof.replicas.pool import Launch, Pool
from pytest_opprof.replicas.sides import CannotRun, Sides
from pytest_opprof.report.message import update_command
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.launcher import find_launch
from pytest_opprof.run.measured import Measured
from pytest_opprof.run.measurer import Measurer
from pytest_opprof.run.outcome import Entry, stable_id
from pytest_opprof.run.pending import PendingVerdict, open_verdict
from pytest_opprof.run.references import advise_on_upgrade, attach_baseline

__tracebackhide__ = True


def bisect_notes(
    clone: Clone, settings: Settings, good: str | None, bad: str | None, test: str
) -> list[str]:
    """Nothing unless several commits could be the cause. `bad` is the base, if it is at fault."""
    if good is None or settings.update or settings.against_python or settings.against_packages:
        return []
    try:
        good = git(clone, "merge-base", "--end-of-options", good, bad or "HEAD")
        commits = int(git(clone, "rev-list", "--count", f"{good}..{bad or 'HEAD'}"))
    except GitError:  # a folder, or no repository
        return []
    flags = {"--opprof-work-only": settings.work_only, "--opprof-benchmarks": settings.benchmarks}
    arguments = [*(flag for flag, given in flags.items() if given), test]
    if settings.build:
        arguments.insert(0, f"--opprof-build={settings.build}")
    # A shallow clone can fetch a commit only by its whole name.
    ends = [end if is_shallow(clone.root) else end[:10] for end in filter(None, (good, bad))]
    command = shlex.join(["opprof", "bisect", *ends, "--", *arguments])
    which = f"which of {commits} commits" if commits > 1 else "the line that"
    return [f"to find {which} did it: {command}"] if commits > 1 or bad else []


_HASH_DIGITS = 8  # enough to tell one file's versions apart


class Verdicts:
    def __init__(
        self, session: pytest.Session, settings: Settings, baselines: Baselines, pool: Pool
    ) -> None:
        self._config = session.config
        self._settings = settings
        self._baselines = baselines
        self._job = find_launch()
        items = list(filter(is_perf_test, session.items)) or session.items
        self.tests = len(items)
        interpreter = describe_interpreter(self._config)
        start = describe_start(self._config, settings, items)
        self.alone = launch_in(interpreter, start)
        self.this_side = launch_in(for_pairs(interpreter), start)
        project = baselines.project()
        if project and not self._config.rootpath.resolve().is_relative_to(project.root):
            project = None  # this worker is on another host
        root = Path(project.root if project else self._config.rootpath)
        self._copies = find_copies(root, project.files if project else (), sys.path)
        self._files = project.files if project else {}
        installed = {str(copy.path): copy.source for copy in self._copies}
        self._own_places = Roots(str(root), "", installed=installed)
        self._packages = Packages(copy.path for copy in self._copies)
        cache = pytest_cache(self._config)
        variables = own_environment(dict(interpreter.env))
        build = (
            Build(settings.build, variables, announcer(self._config)) if settings.build else None
        )
        clones = functools.partial(clone_at, self._config)
        self._sides = Sides(
            pool, project, self._copies, settings.shared_paths, cache, clones, build
        )
        self._config.add_cleanup(self._sides.close)
        self._other_side = check_other_side(self._config, settings) if settings.paired else None
        try:
            if self._other_side:
                self.launch_of(self._other_side)
        except CannotRun as error:
            raise pytest.UsageError(f"{settings.against} cannot run: {error}") from None
        sources = {copy.path: root / copy.source for copy in self._copies}
        self.code = UserCode(self._config.rootpath, sources)

    def launch_of(self, side: Side) -> Launch:
        return self._sides.launch(side, self.this_side, self._config.rootpath)

    def open(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[PendingVerdict]:
        if not (measurer.measured or unmeasured_reason or measurer.opted_out) and is_perf_test(
            item
        ):
            measurer.note_nothing_measured(options_for(item, measurer.defaults))
        return [
            self._open(item, measured, unmeasured_reason) for measured in measurer.measured.values()
        ]

    def _open(
        self, item: pytest.Item, measured: Measured, unmeasured_reason: str | None
    ) -> PendingVerdict:
        settings, record = self._settings, measured.record
        rules = Rules(
            runs=settings.runs, tests=self.tests, update=settings.update, strict=settings.strict
        )
        pending = open_verdict(stable_id(item), measured, rules)
        evidence = pending.evidence
        environment = replace(record.environment, packages=self._packages.behind(measured.files))
        sources = self._sources([str(item.path), *measured.files])
        evidence.record = replace(record, environment=environment, sources=sources)
        evidence.notes += stale_copy_notes(self._copies, measured.files)
        if unmeasured_reason:
            evidence.unmeasured_reason, evidence.excused = unmeasured_reason, True
        about_packages = settings.paired and not settings.against
        stale = find_stale_file(Path(self._own_places.this), self._copies, measured.files)
        if stale and not (about_packages or evidence.unmeasured_reason):
            evidence.unmeasured_reason = (
                f"the step ran an installed copy of {stale} that lacks your latest edits; install "
                "the project again, or with `pip install -e`"
            )
        return pending

    def _sources(self, files: list[str]) -> dict[str, str]:
        """The hashes of those that are the project's."""
        places = (self._own_places.relative(file) for file in files if os.path.isabs(file))
        paths = {place.as_posix() for place in places if place} & self._files.keys()
        return {path: self._files[path][:_HASH_DIGITS] for path in sorted(paths)}

    def attach_references(self, measurements: list[PendingVerdict]) -> None:
        if self._other_side:
            for pending in measurements:
                pending.evidence.old_side, pending.old_side = "ref", self._other_side
            return
        stored = self._baselines.load(measurements[0].evidence.test)
        names = {pending.evidence.record.name for pending in measurements}
        for pending in measurements:
            machine = self._machine(pending)
            attach_baseline(
                pending, stored, machine, self._settings, self._baselines, self._sides, names
            )

    def _machine(self, pending: PendingVerdict) -> str:
        """Each measurement's own, so that one on another device does not move the rest."""
        record = pending.measured.record
        own = WORK_ONLY_FOLDER if record.conditions.work_only else machine_key(record.environment)
        return self._settings.machine or own

    def entry(self, item: pytest.Item, pending: PendingVerdict, decision: Decision) -> Entry:
        result = decision.result
        if result.verdict == "improved" and (update := self.update_command(item)):
            result.notes.append(f"to guard the gain: {update}")
        if not self._job:  # these commands start one process
            test = self._argument(item)
            result.notes += advise_on_upgrade(result, pending.evidence, self._settings, test)
            if result.verdict == "regressed" and (result.fails or result.base_commit):
                good = self._other_side.commit if self._other_side else pending.find_commit()
                clone = clone_at(self._config, Path(self._own_places.this))
                result.notes += bisect_notes(clone, self._settings, good, result.base_commit, test)
        if result.base_commit:
            result.causes.insert(
                0,
                f"the base, {result.base_commit[:10]}, is at fault: it had regressed already, and "
                "this change adds nothing past the tolerance",
            )
        result.machine = self._machine(pending)
        paired, old = self._settings.paired, pending.old_measured
        traces = [*pending.timelines] or [("this run", pending.measured.trace)]
        # A second timeline for every passing test would double the report.
        if old and (paired or result.verdict != "unchanged"):
            traces.append(("the old code", old.trace))
        record = (decision.store or pending.evidence.record) if self._settings.update else None
        store = decision.store is not None
        return Entry(result, self._machine(pending), record, store, [t for t in traces if t[1]])

    def update_command(self, item: pytest.Item) -> str | None:
        if self._settings.update or self._settings.paired:
            return None
        command = update_command(self._settings.update_flags, [self._argument(item)])
        return f"{self._job.command} {command}" if self._job else command

    def _argument(self, item: pytest.Item) -> str:
        return f"{show_path(self._config, item.path)}::{stable_id(item).partition('::')[2]}"
