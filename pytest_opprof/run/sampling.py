"""The sampling loop: fetches what the judge asks for, until it asks for nothing."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_opprof.judge.evidence import Failure, Sample
from pytest_opprof.judge.stopping import Need, Take, lines_would_explain, next_sample, turn_rule
from pytest_opprof.model.timing import CompileTime, Pair, Timing
from pytest_opprof.oldcode.side import Side
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.plan import (
    ALL_WORK,
    CACHE_VARIABLE,
    SCHEDULED_WORK,
    TIME,
    USUAL_CACHE_VARIABLE,
    Pass,
)
from pytest_opprof.replicas.free_memory import process_bytes
from pytest_opprof.replicas.launch import start_afresh
from pytest_opprof.replicas.pairs import run_pair
from pytest_opprof.replicas.pool import Launch, Pool, Seat
from pytest_opprof.replicas.protocol import Done, Run
from pytest_opprof.replicas.sides import CannotRun
from pytest_opprof.run.device_room import DeviceRoom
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
# A pair that took longer has slow fixtures or has compiled, so its replicas are kept for the next.
_QUICK_PAIR_S = 2.0


class _NoCompileTime(Exception):
    """The message says why."""


@dataclass
class Sampler:
    """Runs one test in further processes."""

    test: str
    measurements: Sequence[PendingVerdict]
    pool: Pool
    alone: Launch  # as pytest was started, for samples that are stored or held to stored ones
    this_side: Launch  # as an old side is started
    launch: Callable[[Side], Launch]  # raises CannotRun
    defaults: dict[str, Any]  # for the marker's arguments
    timeout_s: float
    say: Callable[[str], None]
    room: DeviceRoom = field(default_factory=DeviceRoom)

    def gather_evidence(self, only: PendingVerdict | None = None) -> None:
        judged = [only] if only else self.measurements
        works = (pending.measured.record.work for pending in self.measurements)
        self.pool.process_bytes = process_bytes(works)
        while needs := [
            (pending, need)
            for pending in judged
            if (need := next_sample(pending.evidence, pending.rules))
        ]:
            first, need = needs[0]
            if first.measured.imported_compiler:
                self.pool.preload_compiler()
            if need.take is Take.ALONE:  # one run of the test serves all that need this process
                group = [pending for pending, other in needs if other == need]
                for pending, sample in zip(group, self._time_alone(group, need), strict=True):
                    pending.evidence = pending.evidence.add(sample)
            else:
                first.evidence = first.evidence.add(self._take(first, need))
        for pending in () if only else judged:
            lacks_lines = pending.measured.lacks_kernel_lines
            if lacks_lines and lines_would_explain(pending.evidence, pending.rules):
                pending.evidence = pending.evidence.add(self._find_kernel_lines(pending))

    def _take(self, pending: PendingVerdict, need: Need) -> Sample:
        take = {
            Take.PAIR: self._time_pair,
            Take.RECOUNT: self._recount,
            Take.OLD_COUNT: self._count_old_side,
            Take.COLD_START: self._start_cold,
            Take.COLD_COMPILE: self._compile_cold,
            Take.COLD_COMPILE_PAIR: self._compile_cold,
        }[need.take]
        try:
            return take(pending, need)
        except CannotRun as error:
            return Sample(failure=Failure("old side", str(error)))

    def _time_alone(self, group: Sequence[PendingVerdict], need: Need) -> list[Sample]:
        self.say(f"timing in process {need.number + 1}")
        run = replace(self._request(group, TIME), shift_heap=True)
        done = self._ask(Seat(self.alone, f"alone {need.number}", need.root), run, group[0])
        return [from_this_side(pending, done) for pending in group]

    def _time_pair(self, pending: PendingVerdict, need: Need) -> Sample:
        """The replicas of a test's first pair live on, so that wide fixtures are set up once."""
        self.say(f"alternating with the old code, pair {need.number}")
        further = need.number > 1
        this, old = seats = (
            Seat(self.this_side, "new again" if further else "new", need.root),
            Seat(self._old_side(pending), "old again" if further else "old", need.root),
        )
        # Both sides run the same passes, or their heaps would differ.
        passes = TIME | (ALL_WORK if need.lines else SCHEDULED_WORK if need.counts else set())
        seed = random.Random().getrandbits(31)
        ours, theirs = (
            replace(
                self._request([pending], passes, old_side=is_old),
                in_turns=True,
                seed=seed,
                shift_heap=further,
            )
            for is_old in (False, True)
        )
        if not pending.evidence.record.work.counts:  # too large to profile, which is slow to find
            ours = replace(ours, passes=TIME)
        runs = {this: ours, old: theirs}
        self._clear_device(pending)
        self.room.expect(len(seats), pending.measured.device_bytes)
        while not self.room.one_at_a_time:
            replies = self._in_turns(pending, runs, further=further)
            if not any(reply.out_of_memory for reply in replies.values()):
                return from_both_sides(pending, replies[this], replies[old], theirs, need.root)
            self.pool.stop(lambda seat: True)
            self.room.make_more(len(seats))

        replies = {}
        for seat in random.Random().sample(seats, len(seats)):
            replies[seat] = self._ask(seat, replace(runs[seat], in_turns=False), pending)
            self.pool.stop(lambda seat: True)
        sample = from_both_sides(pending, replies[this], replies[old], theirs, need.root)
        return replace(sample, pair=sample.pair and replace(sample.pair, in_turns=False))

    def _in_turns(
        self, pending: PendingVerdict, runs: Mapping[Seat, Run], *, further: bool
    ) -> dict[Seat, Done]:
        self.pool.start(list(runs), self.timeout_s)
        began_s = Clock.real_s()
        enough = turn_rule(pending.evidence, pending.rules)
        replies = run_pair(self.pool, runs, enough, self.timeout_s)
        if further and Clock.real_s() - began_s < _QUICK_PAIR_S:
            self.pool.stop(lambda seat: seat in runs and self.pool.can_fork_again(seat))
        return replies

    def _recount(self, pending: PendingVerdict, need: Need) -> Sample:
        self.say("counting again in another process")
        seat = Seat(self.this_side, "counting", need.root)
        measured, _ = find_measured(
            pending, self._ask(seat, self._request([pending], ALL_WORK), pending)
        )
        return Sample(recount=measured.record.work) if measured else Sample(cannot_recount=True)

    def _count_old_side(self, pending: PendingVerdict, need: Need) -> Sample:
        """Apart from the pairs, whose two sides must do alike."""
        self.say("counting the old code in another process")
        run = self._request([pending], ALL_WORK, old_side=True)
        done = self._ask(Seat(self._old_side(pending), "counting"), run, pending)
        return from_old_side(pending, done, run)

    def _start_cold(self, pending: PendingVerdict, need: Need) -> Sample:
        """A fork would have imported what the first call has to."""
        self.say(f"timing the first call in fresh processes, pair {need.number}")
        timings, imports, began_s = {}, {}, Clock.real_s()
        for is_old in random.Random().sample([False, True], 2):
            launch = start_afresh(self._old_side(pending) if is_old else self.this_side, {})
            run = self._request([pending], frozenset(), old_side=is_old)
            done = self._ask_once(launch, run, pending, need.root)
            measured, reason = find_measured(pending, done)
            time_us, imports[is_old] = measured.first_call if measured else (None, [])
            if time_us is None:
                why = done.lost or reason or "max_steps left no step for it"
                return Sample(cold_start_failure=f"in a fresh process {why}")
            timings[is_old] = Timing([time_us], [time_us], [0.0])
        took_s = Clock.real_s() - began_s
        pair = Pair(timings[False], timings[True], need.root, took_s=took_s, in_turns=False)
        return Sample(cold_start=pair, new_imports=sorted({*imports[False]} - {*imports[True]}))

    def _compile_cold(self, pending: PendingVerdict, need: Need) -> Sample:
        self.say("compiling with empty caches")
        sides = [False, True] if need.take is Take.COLD_COMPILE_PAIR else [False]
        try:
            order = random.Random().sample(sides, len(sides))
            times = {is_old: self._cold_compile_time(pending, old_side=is_old) for is_old in order}
        except _NoCompileTime as error:
            return Sample(compile_failure=str(error))
        return Sample(cold_compiles=[times[is_old] for is_old in sides])

    def _cold_compile_time(self, pending: PendingVerdict, *, old_side: bool) -> CompileTime:
        launch = self._old_side(pending) if old_side else self.this_side
        run = self._request([pending], SCHEDULED_WORK, old_side=old_side)
        with tempfile.TemporaryDirectory(dir=self.pool.folder) as empty:
            env = {CACHE_VARIABLE: empty, "TRITON_CACHE_DIR": str(Path(empty, "triton"))}
            own = pending.measured
            if own.record.conditions.device == "cpu" and own.compile_cache:
                env[USUAL_CACHE_VARIABLE] = own.compile_cache
            done = self._ask_once(start_afresh(launch, env | _NO_REMOTE_CACHES), run, pending)
        where = "in the old code" if old_side else "in a further process"
        measured, reason = find_measured(pending, done)
        if measured is None:
            raise _NoCompileTime(f"{where} {done.lost or reason}")
        if (time := measured.record.work.compile_time) is None:
            raise _NoCompileTime(f"{where} nothing was compiled")
        if time.caches == "warm":
            raise _NoCompileTime(
                f"{where} the compile caches were hit. If the project sets {CACHE_VARIABLE}, use "
                "os.environ.setdefault"
            )
        return time

    def _find_kernel_lines(self, pending: PendingVerdict) -> Sample:
        self.say("finding the lines in fused kernels")
        run = self._request([pending], ALL_WORK)
        done = self._ask_once(start_afresh(self.this_side, _TRACK_LINES), run, pending)
        measured, reason = find_measured(pending, done)
        own = pending.measured
        own.lacks_kernel_lines = False
        kernels = own.record.work.counts.get("compiled_kernels")
        if measured is None or measured.record.work.counts.get("compiled_kernels") != kernels:
            why = done.lost or reason or "it compiled other kernels"
            return Sample(note=f"a further process could not find the fused kernels' lines: {why}")
        own.trace = measured.trace
        return Sample(explained=measured.record.work)

    def _old_side(self, pending: PendingVerdict) -> Launch:
        assert pending.old_side is not None
        return self.launch(pending.old_side)

    def _clear_device(self, pending: PendingVerdict) -> None:
        if pending.evidence.record.conditions.device != "cpu":  # its memory is scarce
            self.pool.stop(lambda seat: True)

    def _ask(self, seat: Seat, run: Run, pending: PendingVerdict, patience: float = 1) -> Done:
        self._clear_device(pending)
        self.room.expect(1, pending.measured.device_bytes)
        while True:
            self.pool.start([seat], patience * self.timeout_s)
            done = self.pool.ask(seat, run, patience * self.timeout_s)
            assert isinstance(done, Done)
            if done.out_of_memory:
                self.pool.stop(lambda seat: True)
            if not (done.out_of_memory and self.room.make_more(1)):
                return done

    def _ask_once(self, launch: Launch, run: Run, pending: PendingVerdict, root: int = 0) -> Done:
        try:
            return self._ask(Seat(launch, "once", root), run, pending, _SLOWER_WHEN_COLD)
        finally:
            self.pool.retire(lambda other: other is launch)

    def _request(
        self, wanted: Sequence[PendingVerdict], passes: frozenset[Pass], *, old_side: bool = False
    ) -> Run:
        requests = [
            pending.request(
                wanted=any(pending is other for other in wanted),
                old_side=old_side,
                profiles=Pass.COUNTS in passes,
            )
            for pending in self.measurements
        ]
        test = wanted[0].old_test if old_side else None
        return Run(test or self.test, self.defaults, passes, requests)
