"""The sampling loop: fetches what the judge asks for, until it asks for nothing."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_opprof.judge.checks import time_tolerance
from pytest_opprof.judge.evidence import Failure, Sample
from pytest_opprof.judge.stopping import Need, lines_would_explain, next_sample
from pytest_opprof.runner.reference.interleave import run_pair
from pytest_opprof.runner.reference.old_sides import CannotRun
from pytest_opprof.runner.replicas.pool import ALONE, THIS_SIDE, Pool
from pytest_opprof.runner.replicas.protocol import Done, Run
from pytest_opprof.runner.worker.compiling import Compiling
from pytest_opprof.runner.worker.pending import PendingVerdict
from pytest_opprof.runner.worker.replies import (
    find_measured,
    from_both_sides,
    from_old_side,
    from_this_side,
)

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
