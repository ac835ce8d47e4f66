"""Answers the search's questions with the gate's own processes and rule."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from pytest_opprof.history.bisect.readings import Answer, Question, read_result
from pytest_opprof.history.repository import BadInput, find_build_command, find_shared_paths
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.oldcode.checkout import describe_miss
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import own_environment
from pytest_opprof.oldcode.installed import find_copies
from pytest_opprof.oldcode.native import HOW_TO_BUILD, Build
from pytest_opprof.oldcode.project import scan_project
from pytest_opprof.oldcode.side import Side
from pytest_opprof.options import refuse_build_command
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.plan import ALL_WORK, SCHEDULED_WORK, TIME
from pytest_opprof.replicas.launch import as_interpreter, for_pairs, launch_in
from pytest_opprof.replicas.lock import DeviceLock
from pytest_opprof.replicas.pool import Launch, Pool, Seat
from pytest_opprof.replicas.protocol import Done, Run, Start, Suite
from pytest_opprof.replicas.sides import CannotRun, Sides
from pytest_opprof.run.pending import open_verdict
from pytest_opprof.run.sampling import Sampler

_CHECKOUTS = 2  # the two that are being compared
_SLOWER_IN_A_PAIR = 5  # than the test's first run, as in the gate


class Answers:
    """Every commit runs in a checkout of its own. The repository is only read."""

    def __init__(
        self,
        clone: Clone,
        cwd: Path,
        arguments: Sequence[str],
        copied: Sequence[str],
        pool: Pool,
        say: Callable[[str], None],
    ) -> None:
        self._top = top = clone.root
        self._copied = tuple(copied)  # paths below the top
        self._pool = pool
        self._lock = DeviceLock(lambda phase: None)
        # As under `python -m pytest`, the first entry is the current folder.
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        sys_path = list(dict.fromkeys([str(cwd), *map(os.path.abspath, given), *sys.path[1:]]))
        interpreter = for_pairs(as_interpreter(cwd, own_environment(), sys_path))
        self._pool.start_root_early(interpreter)
        start = Start(["-p", "opprof", *arguments], sys_path, files=None, describe=True)
        self._launches: dict[tuple[str, ...] | None, Launch] = {None: launch_in(interpreter, start)}
        project = scan_project(top)
        copies = find_copies(top, project.files, sys_path)
        shared = find_shared_paths(top, cwd)
        command = find_build_command(top, cwd, arguments)
        if problem := refuse_build_command(command):
            raise BadInput(problem)
        build = (
            Build(command, own_environment(), lambda text: say(f"{text}; ")) if command else None
        )
        self._sides = Sides(
            pool, project, copies, shared, lambda name: None, lambda root: clone, build, _CHECKOUTS
        )

    def close(self) -> None:
        self._lock.release()
        self._sides.close()

    def answer(self, question: Question, limit_s: float) -> Answer:
        """`limit_s` is for one run of one test."""
        began_s = Clock.real_s()
        try:
            answer = self._answer(question, limit_s)
        except CannotRun as error:
            answer = Answer(trouble=str(error))
        finally:
            self._lock.release()
            self._pool.stop(lambda seat: True)
        answer.took_s = Clock.real_s() - began_s
        return answer

    def _answer(self, question: Question, limit_s: float) -> Answer:
        if question.old and question.rootdir:  # first, or the new commit would push it out
            with suppress(CannotRun):
                self._launch(question, question.old, question.rootdir)
        seat = Seat(self._launch(question, question.new, question.rootdir), "first")
        self._pool.start([seat], limit_s)
        if (suite := self._pool.suites.get(seat.launch)) is None:
            return Answer(trouble=self._pool.why_not_started(seat.launch))
        assert seat.launch.start.roots is not None
        answer = Answer(rootdir=os.path.relpath(suite.rootdir, seat.launch.start.roots.other))
        answer.trouble = next(iter(suite.errors), None)
        tests = [test for test in suite.tests if test in (question.tests or suite.tests)]
        if not (tests or answer.trouble):
            answer.trouble = "no test with the perf marker or the opprof fixture was selected"
        for test in tests:
            self._judge(test, question, seat, suite, answer, limit_s)
        return answer

    def _judge(
        self,
        test: str,
        question: Question,
        seat: Seat,
        suite: Suite,
        answer: Answer,
        limit_s: float,
    ) -> None:
        timed = question.effort != "count" and not suite.work_only
        work = SCHEDULED_WORK if question.effort == "time" else ALL_WORK
        run = Run(test, suite.defaults, work | TIME if timed else work)
        self._pool.start([seat], limit_s)
        done = self._pool.ask(seat, run, suite.timeout_s or limit_s)
        assert isinstance(done, Done)
        if trouble := _trouble(done):
            answer.trouble = trouble
            return
        rules = Rules(runs=suite.runs, tests=len(question.tests or suite.tests))
        measurements = [open_verdict(test, measured, rules) for measured in done.measured]
        for pending in measurements:
            if question.old:
                pending.evidence.old_side, pending.old_side = "ref", Side(commit=question.old)
            else:
                pending.evidence.missing = "only counted"
            if question.effort == "time":  # with equal work on both sides, none is counted
                pending.evidence.baseline = replace(pending.evidence.record, samples=[])
                pending.evidence.old_code_is_exact = True
            if question.effort in ("pair", "time"):
                pending.rules = replace(pending.rules, runs=1)
        self._lock.hold({pending.measured.lock_name for pending in measurements}, test)
        Sampler(
            test,
            measurements,
            self._pool,
            seat.launch,
            seat.launch,
            lambda side: self._launch(question, side.commit, answer.rootdir),
            suite.defaults,
            suite.timeout_s or max(limit_s, _SLOWER_IN_A_PAIR * done.took_s),
            lambda phase: None,
        ).gather_evidence()
        answer.readings += [read_result(pending.decide().result) for pending in measurements]

    def _launch(self, question: Question, commit: str | None, rootdir: str | None) -> Launch:
        files = None
        if question.tests:  # other files need not exist, or import, at this commit
            paths = (
                self._top / (rootdir or "") / test.partition("::")[0] for test in question.tests
            )
            files = tuple(sorted(set(map(os.path.normpath, paths))))
        if files not in self._launches:
            whole = self._launches[None]
            start = replace(whole.start, files=list(files or ()))
            self._launches[files] = dataclasses.replace(whole, start=start)
        side = Side(commit=commit, todays=(*self._copied, *question.todays))
        return self._sides.launch(
            side, self._launches[files], self._top / rootdir if rootdir else None
        )


def _trouble(done: Done) -> str | None:
    if done.leak:
        return f"it imported {done.leak} from the work tree, and not from the commit"
    if done.stale_build:
        return f"it used {done.stale_build}, built from other native source. {HOW_TO_BUILD}"
    if done.missed:
        return f"it {describe_miss(done.missed)}"
    return done.lost or (done.failure and f"the test {done.failure}")
