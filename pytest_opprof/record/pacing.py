"""How many rounds to time, and in what order."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Sequence
from statistics import median

from pytest_opprof.model.timing import looks_uneven, shows_the_mean
from pytest_opprof.record.stepper import Steps
from pytest_opprof.record.timer import PREFETCHED_BELOW, Prefetching, Round, Timer

__tracebackhide__ = True

MIN_ROUNDS = 3

# Lazy compilation and clock ramps can hold a step on a slow plateau for dozens of calls.
_WARM_STEPS = 40
_WARM_ROUNDS = 11
_WARM_LIMIT_S = 1.0
_ROUNDS = 30
_ROUNDS_LIMIT_S = 0.6
_FEWEST_UNHURRIED_ROUNDS = 5
_DRIFT = 1.25
_EXTRA_WINDOWS = 3
_SLOWEST_FOR_A_MEAN_US = 3_000_000  # one block of such steps takes two minutes
_EARLY_ROUNDS = 12
# Python starts a full collection after 133 smaller ones at the soonest, and with torch loaded it
# takes about 0.1 s. Fewer than this many a second cannot add a tenth to the time.
_COLLECTIONS_PER_S = 100
_COLLECTOR_S = 1.0  # of steps, to wait for the first full collection and to see several
_LEAST_COLLECTOR_SHARE = 0.04  # below the smallest default tolerance
_ENOUGH_FULL_COLLECTIONS = 6
_MOST_COLLECTOR_ROUNDS = 5000  # five seconds of the shortest rounds
_WORKERS_WARM_STEPS, _WORKERS_WARM_S = 256, 0.25  # to empty a queue that filled while we profiled
_LONGEST_PAUSE_S = 2.0

Pace = Callable[["Pacer"], Steps[None]]


class Turns:
    """When the timed rounds run. This is for a process that waits for no other."""

    def pace(self, pacer: Pacer) -> Steps[None]:
        yield from pacer.run()

    def wait(self) -> None:
        """Before each step that gives device time, since a device's clock drifts too."""


class Pacer:
    """Drives one timer, or several in turns, and knows which rounds came after the warm-up."""

    def __init__(self, timers: Sequence[Timer], workers: int = 0) -> None:
        """`workers` are the threads or processes that live beside the steps."""
        self._workers = workers
        self.timers = timers
        #: Other steps have shown a slow one among them, which a few rounds could miss.
        self.may_be_uneven = False
        self._first_kept: int | None = None
        self._order = random.Random(0 if timers[0].ranks.several else None)

    def warm_up(self, known_steps: int | None = None) -> Steps[None]:
        """`known_steps` is how many were enough in another process."""
        steps = min(known_steps or _WARM_STEPS, _WARM_STEPS)
        main = self.timers[0]
        # With few steps allowed, most are kept for timing.
        steps_until = main.stepper.done + main.stepper.left / 3 - 1
        elapsed_s = self._stopwatch()
        while main.stepper.done <= steps_until and elapsed_s() < _WARM_LIMIT_S:
            # Short steps need the rounds to find their batch size.
            sized = len(main.rounds) >= _WARM_ROUNDS or (main.rounds and not main.is_short)
            warm_steps = sum(timed_round.batch for timed_round in main.rounds)
            queued = self._workers and warm_steps < _WORKERS_WARM_STEPS
            if (
                sized
                and main.stepper.done >= steps
                and not (queued and elapsed_s() < _WORKERS_WARM_S)
            ):
                break
            yield from self.turn(adapt=True)
        while main.stepper.done <= steps_until and any(map(_awaits_collector, self.timers)):
            yield from self.turn(rewarm=False)
        for timer in self.timers:
            timer.collector_share = _collector_share(timer.rounds)
            if self._workers and timer.stepper.done + 8 * self._workers <= steps_until:
                timer.prefetching = yield from _find_prefetching(timer, self._workers)
        if any(timer.prefetching for timer in self.timers):
            yield from self.turn(rewarm=True)  # which uses up what that trial left
        self._first_kept = len(main.rounds)

    def turn(self, *, adapt: bool = False, rewarm: bool | None = None) -> Steps[None]:
        rewarm = len(self.timers) > 1 if rewarm is None else rewarm
        for timer in self._order.sample(self.timers, len(self.timers)):
            yield from timer.round(adapt=adapt, rewarm=rewarm)

    def run_briefly(self) -> Steps[None]:
        """A fixed number of steps, so that those which follow are the same in every process."""
        for _ in range(_EARLY_ROUNDS):
            yield from self.turn(rewarm=False)

    def run(self) -> Steps[None]:
        """Warms up, then times a window of rounds; again, a few times, while they drift."""
        if self._first_kept is None:
            yield from self.warm_up()
        main = self.timers[0]
        for extra in range(_EXTRA_WINDOWS + 1):
            first = len(main.rounds)
            while not _enough(main.rounds[first:]):
                yield from self.turn()
            self._first_kept = first
            slow = _spent_s(main.rounds[first:]) > 2 * _ROUNDS_LIMIT_S
            if (slow and extra) or not drift(self.kept()[0]):
                break
        yield from self._go_on_if_uneven()

    def _go_on_if_uneven(self) -> Steps[None]:
        times_us = [timed_round.net_us for timed_round in self.kept()[0]]
        uneven = looks_uneven(times_us) or (self.may_be_uneven and len(times_us) < _ROUNDS)
        if not uneven or median(times_us) > _SLOWEST_FOR_A_MEAN_US:
            return
        while not shows_the_mean(sum(r.batch for r in self.kept()[0]), _spent_s(self.kept()[0])):
            yield from self.turn(rewarm=False)

    def kept(self) -> list[list[Round]]:
        """Each timer's rounds after the warm-up, or the later ones if steps ran out early."""
        count = min(len(timer.rounds) for timer in self.timers)
        first = self._first_kept
        if first is None or count - first < MIN_ROUNDS:
            first = max(0, min(count // 2, count - MIN_ROUNDS))
        return [timer.rounds[first:count] for timer in self.timers]

    def steps_until_steady(self) -> int:
        """Where the slow beginning ended, as far as the rounds show it."""
        rounds = self.timers[0].rounds
        steady_us = median(timed_round.net_us for timed_round in self.kept()[0])
        steady = (
            timed_round.steps_done
            for timed_round in rounds
            if timed_round.net_us <= _DRIFT * steady_us
        )
        return next(steady, rounds[-1].steps_done)

    def _stopwatch(self) -> Callable[[], float]:
        wall_ns, highest = self.timers[0].clock.wall_ns, self.timers[0].ranks.highest
        began_ns = wall_ns()
        return lambda: highest(wall_ns() - began_ns)[0] / 1e9 / len(self.timers)


def _keeps_collector_busy(rounds: Sequence[Round]) -> bool:
    own_s = _spent_s(rounds) - sum(timed_round.full_collections_us for timed_round in rounds) / 1e6
    return sum(timed_round.collections for timed_round in rounds) > _COLLECTIONS_PER_S * own_s


def _awaits_collector(timer: Timer) -> bool:
    """Whether more steps are needed to see what full collections cost. A median would miss them."""
    rounds, spent_s = timer.rounds, _spent_s(timer.rounds)
    if not _keeps_collector_busy(rounds):
        return False
    full = [number for number, timed_round in enumerate(rounds) if timed_round.full_collections_us]
    if len(rounds) >= _MOST_COLLECTOR_ROUNDS or len(full) >= _ENOUGH_FULL_COLLECTIONS:
        return False
    if len(full) != 1:
        return spent_s < _COLLECTOR_S
    patience_s = rounds[full[0]].full_collections_us / 1e6 / _LEAST_COLLECTOR_SHARE
    return _spent_s(rounds[full[0] :]) < patience_s


def _collector_share(rounds: Sequence[Round]) -> float:
    """Over whole periods. 0 also where most rounds have a full collection, and so show it."""
    full = [number for number, timed_round in enumerate(rounds) if timed_round.full_collections_us]
    periods = rounds[full[0] + 1 : full[-1] + 1] if full else []
    if not periods or len(periods) < 2 * (len(full) - 1) or not _keeps_collector_busy(rounds):
        return 0.0
    whole_us = sum(timed_round.net_us * timed_round.batch for timed_round in periods)
    collecting_us = sum(timed_round.full_collections_us for timed_round in periods)
    return collecting_us / whole_us if collecting_us < whole_us else 0.0


def _find_prefetching(timer: Timer, workers: int) -> Steps[Prefetching | None]:
    """By trying whether a step is quicker after a pause."""
    times_us = []
    for _ in range(4):  # the first may follow another step's turn
        times_us.append((yield from timer.time_steps(workers)).net_us)
    sustained_us = median(times_us[1:])
    # One sign is enough: a miss would hide most of the time, and a false find costs a few steps.
    for _ in range(3):
        threading.Event().wait(min(2 * workers * sustained_us / 1e6, _LONGEST_PAUSE_S))
        if (yield from timer.time_steps(workers)).net_us < PREFETCHED_BELOW * sustained_us:
            return Prefetching(workers, sustained_us)
    return None


def _enough(rounds: Sequence[Round]) -> bool:
    if len(rounds) < _FEWEST_UNHURRIED_ROUNDS:
        return False
    return len(rounds) >= _ROUNDS or _spent_s(rounds) >= _ROUNDS_LIMIT_S


def _spent_s(rounds: Sequence[Round]) -> float:
    return sum(timed_round.cost_us for timed_round in rounds) / 1e6


def drift(rounds: Sequence[Round]) -> float:
    """The change from the first third of the rounds to the last, or 0 if it is slight."""
    third = max(2, len(rounds) // 3)
    early, late = rounds[:third], rounds[-third:]

    def ratio(value: Callable[[Round], float]) -> float:
        return median(map(value, late)) / median(map(value, early))

    step = ratio(lambda timed_round: timed_round.net_us)
    machine = ratio(lambda timed_round: timed_round.probe_us)
    # What the probe shares is the machine's drift, not the step's.
    if all(max(change, 1 / change) > _DRIFT for change in (step, step / machine)):
        return step - 1
    return 0.0
