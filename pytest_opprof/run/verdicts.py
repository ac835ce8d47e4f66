"""Each measurement's way to a verdict: its rules, what it is compared with, and its entry."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_opprof.baselines.folder import WORK_ONLY_FOLDER
from pytest_opprof.baselines.machine import machine_key
from pytest_opprof.judge.evidence import Evidence, Failure, Rules
from pytest_opprof.judge.verdict import Decision, decide
from pytest_opprof.marker import Options, is_perf_test, options_for
from pytest_opprof.model.timing import Pair
from pytest_opprof.oldcode.edits import find_edits
from pytest_opprof.oldcode.git import GitError, git
from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.oldcode.installed import Packages, find_copies, find_stale_file, stale_copy_notes
from pytest_opprof.options import Settings, show_path
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.recorder import empty_recording
from pytest_opprof.replicas.launch import describe_launch, for_pairs
from pytest_opprof.replicas.old_sides import OldSides
from pytest_opprof.replicas.pool import ALONE, THIS_SIDE, Pool
from pytest_opprof.report.message import update_command
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.launcher import find_launch
from pytest_opprof.run.measured import Measured, from_recording
from pytest_opprof.run.measurer import Measurer
from pytest_opprof.run.outcome import Entry, stable_id
from pytest_opprof.run.pending import PendingVerdict, advise_on_upgrade, attach_baseline

__tracebackhide__ = True


def bisect_notes(root: Path, settings: Settings, baseline: str | None, test: str) -> list[str]:
    """Nothing unless several commits could be the cause. `baseline` is its commit, if known."""
    good = settings.against or baseline
    if good is None or settings.update or settings.against_python or settings.against_packages:
        return []
    try:
        good = git(root, "merge-base", "--end-of-options", good, "HEAD")
        commits = int(git(root, "rev-list", "--count", f"{good}..HEAD"))
    except GitError:  # a folder, or no repository
        return []
    flags = {"--opprof-work-only": settings.work_only, "--opprof-benchmarks": settings.benchmarks}
    arguments = [*(flag for flag, given in flags.items() if given), test]
    command = shlex.join(["opprof", "bisect", good[:10], "--", *arguments])
    return [f"to find which of {commits} commits did it: {command}"] if commits > 1 else []


_HASH_DIGITS = 8  # enough to tell one file's versions apart


class Verdicts:
    def __init__(
        self, session: pytest.Session, settings: Settings, baselines: Baselines, pool: Pool
    ) -> None:
        self._config = session.config
        self._settings = settings
        self._baselines = baselines
        self._launch = find_launch()
        items = list(filter(is_perf_test, session.items)) or session.items
        self._tests = len(items)
        launch = describe_launch(self._config, settings, items)
        pool.launches |= {ALONE: launch, THIS_SIDE: for_pairs(launch)}
        project = baselines.project()
        if project and not self._config.rootpath.resolve().is_relative_to(project.root):
            project = None  # this worker is on another host
        root = Path(project.root if project else self._config.rootpath)
        self._copies = find_copies(root, project.files if project else (), sys.path)
        self._files = project.files if project else {}
        installed = {str(copy.path): copy.source for copy in self._copies}
        self._own_places = Roots(str(root), "", installed=installed)
        self._packages = Packages(copy.path for copy in self._copies)
        self._old_sides = OldSides(self._config, pool, project, self._copies, settings.shared_paths)
        self._other_side = self._old_sides.for_paired_run(settings) if settings.paired else None
        sources = {copy.path: root / copy.source for copy in self._copies}
        self.code = UserCode(self._config.rootpath, sources)

    def open(
        self, item: pytest.Item, measurer: Measurer, unmeasured_reason: str | None
    ) -> list[PendingVerdict]:
        measured, options = dict(measurer.measured), dict(measurer.options)
        if not (measured or unmeasured_reason or measurer.opted_out) and is_perf_test(item):
            options[None] = options_for(item, measurer.defaults)
            recording = empty_recording(
                "the test asked for the opprof fixture and measured nothing"
            )
            work_only = self._settings.work_only
            measured[None] = from_recording(
                None, options[None].plan, recording, work_only=work_only
            )
        return [
            self._open(item, measured[name], options[name], unmeasured_reason) for name in measured
        ]

    def _open(
        self, item: pytest.Item, measured: Measured, options: Options, unmeasured_reason: str | None
    ) -> PendingVerdict:
        settings, record = self._settings, measured.record
        rules = Rules(
            budgets=options.budgets,
            tolerances=options.tolerances,
            runs=options.runs or settings.runs,
            tests=self._tests,
            compile_time=options.plan.compile_time,
            update=settings.update,
            strict=settings.strict,
        )
        environment = replace(record.environment, packages=self._packages.behind(measured.files))
        sources = self._sources([str(item.path), *measured.files])
        evidence = Evidence(
            test=stable_id(item),
            record=replace(record, environment=environment, sources=sources),
            unmeasured_reason=unmeasured_reason or measured.unmeasured_reason,
            excused=bool(unmeasured_reason or measured.device_absent),
            notes=[*measured.notes, *stale_copy_notes(self._copies, measured.files)],
            from_files=measured.from_file,
        )
        about_packages = settings.paired and not settings.against
        stale = find_stale_file(Path(self._own_places.this), self._copies, measured.files)
        if stale and not (about_packages or evidence.unmeasured_reason):
            evidence.unmeasured_reason = (
                f"the step ran an installed copy of {stale} that lacks your latest edits; install "
                "the project again, or with `pip install -e`"
            )
        if measured.reference:
            evidence.speedups.append(Pair(record.samples[0], measured.reference))
        if measured.input_error:
            evidence.failures.append(Failure("input", measured.input_error, fails=True))
        found_cpu = options.plan.device is None and record.conditions.device == "cpu"
        return PendingVerdict(measured, evidence, rules, found_cpu and not measured.from_file)

    def _sources(self, files: list[str]) -> dict[str, str]:
        """The hashes of those that are the project's."""
        places = (self._own_places.relative(file) for file in files if os.path.isabs(file))
        paths = {place.as_posix() for place in places if place} & self._files.keys()
        return {path: self._files[path][:_HASH_DIGITS] for path in sorted(paths)}

    def attach_references(self, pending: list[PendingVerdict]) -> None:
        if side := self._other_side:
            for one in pending:
                one.evidence.old_side, one.prepare_old_side = "ref", lambda: side
            return
        stored = self._baselines.load(pending[0].evidence.test)
        names = {one.evidence.record.name for one in pending}
        for one in pending:
            machine = self._machine(one)
            attach_baseline(
                one, stored, machine, self._settings, self._baselines, self._old_sides, names
            )

    def _machine(self, pending: PendingVerdict) -> str:
        """Each measurement's own, so that one on another device does not move the rest."""
        settings, environment = self._settings, pending.measured.record.environment
        return settings.machine or (
            WORK_ONLY_FOLDER if settings.work_only else machine_key(environment)
        )

    def decide(self, pending: PendingVerdict) -> Decision:
        old, new = pending.old_measured, pending.measured
        return decide(
            pending.evidence,
            pending.rules,
            lambda: find_edits(old.definitions, new.definitions) if old else [],
        )

    def entry(self, item: pytest.Item, pending: PendingVerdict, decision: Decision) -> Entry:
        result = decision.result
        if result.verdict == "improved" and (update := self.update_command(item)):
            result.notes.append(f"to guard the gain: {update}")
        if not self._launch:  # these commands start one process
            test = self._argument(item)
            result.notes += advise_on_upgrade(result, pending.evidence, self._settings, test)
            if result.verdict == "regressed" and result.fails:
                root, commit = self._config.rootpath, pending.find_commit()
                result.notes += bisect_notes(root, self._settings, commit, test)
        result.machine = self._machine(pending)
        paired, old = self._settings.paired, pending.old_measured
        traces = [*pending.timelines] or [
            ("this side" if paired else "this run", pending.measured.trace)
        ]
        # A second timeline for every passing test would double the report.
        if old and (paired or result.verdict != "unchanged"):
            traces.append(("the other side" if paired else "the baseline's code", old.trace))
        record = (decision.store or pending.evidence.record) if self._settings.update else None
        store = decision.store is not None
        return Entry(result, self._machine(pending), record, store, [t for t in traces if t[1]])

    def update_command(self, item: pytest.Item) -> str | None:
        if self._settings.update or self._settings.paired:
            return None
        command = update_command(self._settings.update_flags, [self._argument(item)])
        return f"{self._launch.command} {command}" if self._launch else command

    def _argument(self, item: pytest.Item) -> str:
        return f"{show_path(self._config, item.path)}::{stable_id(item).partition('::')[2]}"
