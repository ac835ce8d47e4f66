"""Has two live replicas take rounds of steps in turns."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Mapping

from pytest_opprof.judge.estimators import median_score
from pytest_opprof.model.timing import shows_the_mean
from pytest_opprof.replicas.pool import Pool, Slot
from pytest_opprof.replicas.protocol import Done, Finish, Reply, Run, Turn, Waiting

_FEWEST_TURNS = 6
_TURNS = 12
_MOST_TURNS = 60
_LIMIT_US = 500_000  # of steps, on the slower side
_ERROR_PER_TOLERANCE = 0.14  # past this, the processes' memory layout outweighs the turns' noise
_EQUAL_PER_TOLERANCE = 0.25  # a change as large as the tolerance is then three errors away


def run_pair(
    pool: Pool, runs: Mapping[Slot, Run], tolerance: float, timeout_s: float
) -> dict[Slot, Done]:
    """`runs` has this side's first. A smaller `tolerance` takes more turns."""
    slots = list(runs)
    pool.start(slots, timeout_s)
    order = random.Random()
    uneven = any(one.wanted and one.uneven for one in runs[slots[0]].measurements)
    with pool.using(slots):
        # One at a time, so that neither warms up or profiles beside the other.
        replies = {s: pool.ask(s, runs[s], timeout_s) for s in order.sample(slots, len(slots))}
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
            if _enough(ratios, spent_us, tolerance) and not lacks_mean:
                break
            for slot in order.sample(slots, len(slots)):
                replies[slot] = pool.ask(slot, turn, timeout_s)
        # On a device, the profiled steps that follow are taken in turns as well.
        while unfinished := [slot for slot in slots if not isinstance(replies[slot], Done)]:
            for slot in order.sample(unfinished, len(unfinished)):
                # Without this side, the old one's time can be set against the first process's.
                finish = Finish(time_alone=turn is None and slot != slots[0])
                replies[slot] = pool.ask(slot, finish, timeout_s)
        return {slot: reply for slot, reply in replies.items() if isinstance(reply, Done)}


def _all_waiting(replies: Mapping[Slot, Reply]) -> list[Waiting]:
    waiting = [reply for reply in replies.values() if isinstance(reply, Waiting)]
    return waiting if len(waiting) == len(replies) else []


def _enough(ratios: list[float], spent_us: float, tolerance: float) -> bool:
    if len(ratios) < _FEWEST_TURNS:
        return False
    if spent_us > _LIMIT_US or len(ratios) >= _MOST_TURNS:
        return True
    score = median_score(ratios)
    plainly_equal = max(abs(score.value), score.error) < _EQUAL_PER_TOLERANCE * tolerance
    return len(ratios) >= _TURNS and (
        plainly_equal or score.error < _ERROR_PER_TOLERANCE * tolerance
    )
