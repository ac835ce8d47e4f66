"""The sampling loop: fetches what the judge asks for, until it asks for nothing."""

from __future__ import annotations

import dataclasses
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pytest_opprof.judge.checks import time_tolerance
from pytest_opprof.judge.evidence import Failure, Sample
from pytest_opprof.judge.stopping import Need, lines_would_explain, next_sample
from pytest_opprof.model.timing import CompileTime
from pytest_opprof.record.plan import CACHE_VARIABLE, USUAL_CACHE_VARIABLE
from pytest_opprof.record.torch_private.inductor import find_usual_cache
from pytest_opprof.replicas.old_sides import CannotRun
from pytest_opprof.replicas.pairs import run_pair
from pytest_opprof.replicas.pool import ALONE, THIS_SIDE, Pool
from pytest_opprof.replicas.protocol import Done, Run
from pytest_opprof.run.pending import PendingVerdict
from pytest_opprof.run.replies import find_measured, from_both_sides, from_old_side, from_this_side

_SLOWER_WHEN_COLD = 10  # the timeout comes from a run that may have found everything cached
_NO_REMOTE_CACHES = {
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
}
# A cached graph would give the lines that it once had. The kernels' machine code is still reused.
_TRACK_LINES = {
    "INDUCTOR_PROVENANCE": "1",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}


class _NoTime(Exception):
    """The message says why."""


@dataclasses.dataclass
class Compiling:
    pool: Pool
    one: PendingVerdict
    timeout_s: float

    def take_cold(self, runs: Mapping[str, Run]) -> Sample:
        """`runs` has this side's first, and then any old side's. They go in random order."""
        try:
            times = {
                side: self._cold(side, runs[side])
                for side in random.Random().sample([*runs], len(runs))
            }
        except _NoTime as error:
            return Sample(compile_failure=str(error))
        return Sample(cold_compiles=[times[side] for side in runs])

    def find_kernel_lines(self, run: Run) -> Sample:
        done = self._run_once(THIS_SIDE, _TRACK_LINES, replace(run, thorough=True))
        measured, reason = find_measured(self.one, done)
        own = self.one.measured
        own.lacks_kernel_lines = False
        kernels = own.record.work.counts.get("compiled_kernels")
        if measured is None or measured.record.work.counts.get("compiled_kernels") != kernels:
            why = done.lost or reason or "it compiled other kernels"
            return Sample(note=f"a further process could not find the fused kernels' lines: {why}")
        own.trace = measured.trace
        return Sample(explained=measured.record.work)

    def _cold(self, side: str, run: Run) -> CompileTime:
        record = self.one.measured.record
        with tempfile.TemporaryDirectory(dir=self.pool.folder) as empty:
            env = {CACHE_VARIABLE: empty, "TRITON_CACHE_DIR": str(Path(empty, "triton"))}
            if record.conditions.device == "cpu" and "compiled_kernels" in record.work.counts:
                env[USUAL_CACHE_VARIABLE] = find_usual_cache()
            done = self._run_once(side, env | _NO_REMOTE_CACHES, run)
        where = "in a further process" if side == THIS_SIDE else "on the old side"
        measured, reason = find_measured(self.one, done)
        if measured is None:
            raise _NoTime(f"{where} {done.lost or reason}")
        if (time := measured.record.work.compile_time) is None:
            raise _NoTime(f"{where} nothing was compiled")
        if time.caches == "warm":
            raise _NoTime(
                f"{where} the compile caches were hit. If the project sets {CACHE_VARIABLE}, use "
                "os.environ.setdefault"
            )
        return time

    def _run_once(self, side: str, env: Mapping[str, str], run: Run) -> Done:
        pool, launch = self.pool, self.pool.launches[side]
        slot, timeout_s = (f"{side}, compiling", 1), _SLOWER_WHEN_COLD * self.timeout_s
        pool.launches[slot[0]] = dataclasses.replace(
            launch, env={**launch.env, **env}, start=replace(launch.start, work_only=True)
        )
        if self.one.measured.record.conditions.device != "cpu":  # its memory is scarce
            pool.stop(lambda other: True)
        try:
            pool.start([slot], timeout_s)
            done = pool.ask(slot, replace(run, profile=True), timeout_s)
        finally:
            pool.stop(lambda other: other == slot)
        assert isinstance(done, Done)
        return done


_USUAL_TOLERANCE = 0.1  # sets the turns for a time that has none, or is only reported


def gather_evidence(pending: Sequence[PendingVerdict], sampler: Sampler) -> None:
    while needs := [
        (one, need) for one in pending if (need := next_sample(one.evidence, one.rules))
    ]:
        first, need = needs[0]
        if need.cold_compile:
            first.evidence = first.evidence.add(sampler.take_cold_compile(first, need))
        elif need.count_only:
            first.evidence = first.evidence.add(sampler.take_count(first, need))
        elif need.paired:
            first.evidence = first.evidence.add(sampler.take_pair(first, need))
        else:  # one run of the test serves all of its measurements that need this process
            group = [one for one, other in needs if other == need]
            for one, sample in zip(group, sampler.take_alone(group, need), strict=True):
                one.evidence = one.evidence.add(sample)
    for one in pending:
        if one.measured.lacks_kernel_lines and lines_would_explain(one.evidence, one.rules):
            one.evidence = one.evidence.add(sampler.find_kernel_lines(one))


@dataclass
class Sampler:
    """Runs one test in further processes."""

    test: str
    pending: Sequence[PendingVerdict]
    pool: Pool
    timeout_s: float
    say: Callable[[str], None]

    def take_alone(self, group: Sequence[PendingVerdict], need: Need) -> list[Sample]:
        self.say("starting further processes")
        self.pool.start([(ALONE, n + 1) for n in range(need.likely)], self.timeout_s)
        self.say(f"timing in process {need.number + 1}")
        done = self.pool.ask((ALONE, need.number), self._run(group), self.timeout_s)
        assert isinstance(done, Done)
        return [from_this_side(one, done) for one in group]

    def take_pair(self, one: PendingVerdict, need: Need) -> Sample:
        evidence = one.evidence
        self.say(f"alternating with the old code, pair {len(evidence.pairs) + 1}")
        assert one.prepare_old_side is not None
        try:
            this, old = (THIS_SIDE, need.number), (one.prepare_old_side(), need.number)
        except CannotRun as error:
            return Sample(failure=Failure("old side", str(error)))
        if evidence.record.conditions.device != "cpu":  # its memory is scarce
            self.pool.stop(lambda slot: slot not in (this, old))
        # The first pair counts the old side's work. Finding its lines can wait for a suspicion,
        # unless that work is the baseline. Both sides do all of it, or their heaps would differ.
        thorough = len(evidence.pairs) == (0 if evidence.old_side == "ref" else 1)
        profile, seed = thorough or not evidence.pairs, random.Random().getrandbits(31)
        ours, theirs = (
            replace(
                self._run([one], old_side=is_old, profile=profile),
                thorough=thorough,
                in_turns=True,
                seed=seed,
            )
            for is_old in (False, True)
        )
        if not evidence.record.work.counts:  # too large to profile, which takes long to find out
            ours = replace(ours, profile=False, thorough=False)
        tolerance = time_tolerance(evidence, one.rules, "time_us") or _USUAL_TOLERANCE
        replies = run_pair(self.pool, {this: ours, old: theirs}, tolerance, self.timeout_s)
        return from_both_sides(one, replies[this], replies[old], theirs)

    def take_count(self, one: PendingVerdict, need: Need) -> Sample:
        self.say(f"counting {'the old code' if need.paired else 'again'} in another process")
        try:
            side = one.prepare_old_side() if need.paired and one.prepare_old_side else ALONE
        except CannotRun as error:
            return Sample(failure=Failure("old side", str(error)))
        slots = [(side, need.number)]
        if one.evidence.record.conditions.device != "cpu":  # its memory is scarce
            self.pool.stop(lambda slot: slot not in slots)
        elif need.number < need.likely:
            slots.append((side, need.likely))
        self.pool.start(slots, self.timeout_s)
        run = replace(
            self._run([one], old_side=need.paired, profile=True), thorough=True, untimed=True
        )
        done = self.pool.ask(slots[0], run, self.timeout_s)
        assert isinstance(done, Done)
        if need.paired:
            return from_old_side(one, done, run)
        measured, _ = find_measured(one, done)
        return Sample(recount=measured.record.work) if measured else Sample(cannot_recount=True)

    def take_cold_compile(self, one: PendingVerdict, need: Need) -> Sample:
        self.say("compiling with empty caches")
        runs = {THIS_SIDE: self._run([one])}
        if need.paired and one.prepare_old_side:
            try:
                runs[one.prepare_old_side()] = self._run([one], old_side=True)
            except CannotRun as error:
                return Sample(failure=Failure("old side", str(error)))
        return Compiling(self.pool, one, self.timeout_s).take_cold(runs)

    def find_kernel_lines(self, one: PendingVerdict) -> Sample:
        self.say("finding the lines in fused kernels")
        return Compiling(self.pool, one, self.timeout_s).find_kernel_lines(self._run([one]))

    def _run(
        self, wanted: Sequence[PendingVerdict], *, old_side: bool = False, profile: bool = False
    ) -> Run:
        requests = [
            one.request(
                wanted=any(one is other for other in wanted), old_side=old_side, profiles=profile
            )
            for one in self.pending
        ]
        return Run(self.test, requests, profile)
