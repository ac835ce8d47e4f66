"""Has two live replicas take rounds of steps in turns."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Mapping

from pytest_opprof.judge.stopping import TurnRule
from pytest_opprof.model.timing import shows_the_mean
from pytest_opprof.replicas.pool import Pool, Seat
from pytest_opprof.replicas.protocol import Done, Finish, Reply, Run, Turn, Waiting


def run_pair(
    pool: Pool, runs: Mapping[Seat, Run], enough: TurnRule, timeout_s: float
) -> dict[Seat, Done]:
    """`runs` has this side's first. Both replicas have been started."""
    seats = list(runs)
    order = random.Random()
    uneven = any(asked.wanted and asked.uneven for asked in runs[seats[0]].measurements or ())
    with pool.using(seats):
        # One at a time, so that neither warms up or profiles beside the other.
        replies = {s: pool.ask(s, runs[s], timeout_s) for s in order.sample(seats, len(seats))}
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        core = order.choice(sorted(cores)) if cores else None
        ratios: list[float] = []
        spent_us, steps = 0.0, 0
        turn = None
        while waiting := _all_waiting(replies):
            if turn is None:
                turn = Turn(min(reply.batch for reply in waiting), core)
            else:
                ratios.append(math.log(waiting[0].step_us / waiting[1].step_us))
                spent_us += max(reply.step_us * reply.batch for reply in waiting)
                steps += min(reply.batch for reply in waiting)
            lacks_mean = uneven and not shows_the_mean(steps, spent_us / 1e6)
            if enough(ratios, spent_us / 1e6) and not lacks_mean:
                break
            for seat in order.sample(seats, len(seats)):
                replies[seat] = pool.ask(seat, turn, timeout_s)
        # On a device, the profiled steps that follow are taken in turns as well.
        while unfinished := [seat for seat in seats if not isinstance(replies[seat], Done)]:
            for seat in order.sample(unfinished, len(unfinished)):
                # Without this side, the old one's time can be set against the first process's.
                finish = Finish(time_alone=turn is None and seat != seats[0])
                replies[seat] = pool.ask(seat, finish, timeout_s)
        return {seat: reply for seat, reply in replies.items() if isinstance(reply, Done)}


def _all_waiting(replies: Mapping[Seat, Reply]) -> list[Waiting]:
    waiting = [reply for reply in replies.values() if isinstance(reply, Waiting)]
    return waiting if len(waiting) == len(replies) else []
