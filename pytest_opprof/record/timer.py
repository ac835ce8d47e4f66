"""Times one round of steps, without the profiler."""

from __future__ import annotations

import gc
import math
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean, median
from typing import NamedTuple

from pytest_opprof.model.timing import BLOCK_STEPS, PROBE, UNEVEN, Timing
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.devices.base import Device
from pytest_opprof.record.ranks import ONE_PROCESS, Ranks
from pytest_opprof.record.stepper import Stepper, Steps

__tracebackhide__ = True


def probe_us(clock: Clock) -> float:
    """A fixed task, whose time shows how fast the core is right now.

    It avoids torch, so that a slower torch cannot explain itself away. Baselines hold its readings:
    a task that changes needs a new name.
    """
    _task()  # unmeasured, or the reading would depend on what the step left in the cache
    start_ns = clock.wall_ns()
    _task()
    return max(clock.wall_ns() - start_ns, 1) / 1000


def _task() -> None:
    table = {}
    for number in range(400):
        table[number & 31] = str(number)


_OLDEST_GENERATION = 2


class Collections(NamedTuple):
    started: int = 0  # of any generation
    full_ns: int = 0  # in those that go through every object in the process


class CollectorWatch:
    def __init__(self) -> None:
        #: Whether a step is being timed. Other collections are left out.
        self.active = False
        self._seen = Collections()
        self._began_ns = 0

    def __enter__(self) -> CollectorWatch:
        gc.callbacks.append(self._note)
        return self

    def __exit__(self, *exc_info: object) -> None:
        gc.callbacks.remove(self._note)

    def take(self) -> Collections:
        """Those since the last call."""
        seen, self._seen = self._seen, Collections()
        return seen

    def _note(self, phase: str, details: dict[str, int]) -> None:
        if not self.active:
            return
        if phase == "start":
            self._began_ns = Clock.thread_ns()
            return
        is_full = details["generation"] == _OLDEST_GENERATION
        spent_ns = Clock.thread_ns() - self._began_ns if is_full else 0
        self._seen = Collections(self._seen.started + 1, self._seen.full_ns + spent_ns)


_ROUND_US = 1000  # shorter than this, the clock and cold caches show in the reading
_ROUND_OF_RANKS_US = 10_000  # ranks start a round up to some 100 us apart
_REWARM_BELOW_US = 5000  # a longer step does not notice what ran before it
_ROUNDS_TO_LEAVE_ROOM_FOR = 20
_SINGLE_ROUNDS = 5
_LARGEST_BATCH = 1000
_FAR, _RECURRING = 3, 3  # interrupts seldom triple a part in three rounds of one sample
#: A step that takes less than this share of its sustained time has found its work done already.
PREFETCHED_BELOW = 0.8
_MOST_DRAINING_STEPS = 256  # deeper than any usual queue; a DataLoader holds two for each worker
_LONGEST_DRAIN = 8  # in sustained steps; taking what is ready is quicker than that
_GROUPS_PER_ROUND = 4  # of one step for each worker, since their results come in bursts


class Round(NamedTuple):
    """Times are per step, except for the cost."""

    wall_us: float
    cpu_us: float
    delay_us: float
    probe_us: float
    batch: int
    cost_us: float  # of the whole round, with its set-up
    steps_done: int  # by its end, of any kind
    collections: int = 0  # of garbage, in the whole round
    full_collections_us: float = 0.0
    parts_us: Mapping[str, float] = {}

    @property
    def net_us(self) -> float:
        return max(self.wall_us - self.delay_us, 1e-3)


class Prefetching(NamedTuple):
    """Threads or processes that work ahead of the steps, as a DataLoader's do."""

    workers: int  # that many steps in a row can be quick
    sustained_us: float


class Timer:
    def __init__(
        self,
        stepper: Stepper,
        device: Device,
        clock: Clock,
        collector: CollectorWatch,
        *,
        cold_cache: bool,
        between_rounds: Callable[[], None],
        ranks: Ranks = ONE_PROCESS,
    ) -> None:
        self.stepper = stepper
        self.clock = clock
        self.ranks = ranks
        self.rounds: list[Round] = []
        self._device = device
        self._cold_cache = cold_cache
        self._between_rounds = between_rounds
        self._collector = collector
        self.batch = 1
        self.prefetching: Prefetching | None = None
        #: The share of the time that full collections take, where each round is to bear it evenly.
        self.collector_share = 0.0
        self._wall_ns = self._cpu_ns = self._delay_ns = 0
        self._started = (0, 0, 0)
        self._helpers_ns = 0
        #: The round's time so far in each part of its steps, by metric.
        self.parts_ns: Counter[str] = Counter()
        self.open_parts: set[str] = set()
        self._has_processes = bool(multiprocessing.active_children())
        self._step_cost_us = 0.0
        self.running = False

    @property
    def is_short(self) -> bool:
        return bool(self.rounds) and self.rounds[-1].wall_us < _REWARM_BELOW_US

    def round(self, *, adapt: bool = False, rewarm: bool = False) -> Steps[None]:
        """Adds a round. With `adapt`, also sizes the next one by it.

        `rewarm` is for a round that follows another step's, which has taken over the caches.
        """
        stepper, batch = self.stepper, self.batch
        if self.prefetching:
            groups = _GROUPS_PER_ROUND if stepper.limit == math.inf else 1
            batch = max(batch, groups * self.prefetching.workers)
            if rewarm:
                yield from self._drain(self.prefetching)
        last = yield from self.time_steps(batch, rewarm=rewarm and not self.prefetching)
        self.rounds.append(last)
        # The first rounds stay single steps, in case the items are few.
        if adapt and len(self.rounds) >= _SINGLE_ROUNDS:
            # By all that a step costs, so that a slow setup is not repeated a hundred times.
            round_us = _ROUND_OF_RANKS_US if self.ranks.several else _ROUND_US
            room = stepper.left / _ROUNDS_TO_LEAVE_ROOM_FOR
            fitting = round_us / self._step_cost_us
            self.batch = max(1, round(min(fitting, 8 * last.batch, _LARGEST_BATCH, room)))

    def _drain(self, prefetching: Prefetching) -> Steps[None]:
        """Uses up what the workers have done while it was another step's turn."""
        workers, sustained_us = prefetching
        spent_us, steps = (
            0.0,
            min(_MOST_DRAINING_STEPS, self.stepper.left / _ROUNDS_TO_LEAVE_ROOM_FOR),
        )
        for _ in range(int(steps // workers)):
            step_us = (yield from self.time_steps(workers)).net_us
            if step_us > PREFETCHED_BELOW * sustained_us:
                return
            if (spent_us := spent_us + step_us) > _LONGEST_DRAIN * sustained_us:
                self.prefetching = Prefetching(workers, step_us)  # the machine has become faster
                return

    def time_steps(self, batch: int, *, rewarm: bool = False) -> Steps[Round]:
        """A round that is not kept."""
        stepper = self.stepper
        self._between_rounds()
        core_us = probe_us(self.clock)
        probed_ns = self.clock.wall_ns()
        together = stepper.back_to_back and not self._cold_cache
        if rewarm and together and self.is_short and stepper.limit == math.inf:
            yield from stepper.step()
        batch = int(min(batch, max(stepper.left, 1)))
        self._wall_ns = self._cpu_ns = self._delay_ns = 0
        self.parts_ns.clear()
        began_ns = self.clock.wall_ns()
        for count in [batch] if together else [1] * batch:
            stepper.prepare()
            if self._cold_cache:
                self._device.flush_cache()
            run = stepper.run(count)
            self.start()
            yield from run
            self.stop()
        per_step = 1000 * batch
        ended_ns = self.clock.wall_ns()
        collections, full_ns = self._collector.take()
        wall_us, cpu_us, delay_us, core_us, whole_us, self._step_cost_us, started, full_us = (
            self.ranks.highest(
                max(self._wall_ns, 1) / per_step,
                min(self._cpu_ns, self._wall_ns) / per_step,
                self._delay_ns / per_step,
                core_us,
                (ended_ns - probed_ns) / 1000,
                max(ended_ns - began_ns - self._delay_ns, 1) / per_step,
                collections,
                full_ns / 1000,
            )
        )
        # All wait when one rank waits for a core, but no step is shorter than a rank's CPU time.
        delay_us = min(delay_us, wall_us - cpu_us)
        if self.collector_share:
            own_us = max(wall_us - delay_us - full_us / batch, 1e-3)
            extra_us = own_us / (1 - self.collector_share) - (wall_us - delay_us)
            wall_us, cpu_us = wall_us + extra_us, max(cpu_us + extra_us, 0)
        times_us = wall_us, cpu_us, delay_us, core_us
        parts_us = {metric: max(ns / per_step, 1e-3) for metric, ns in self.parts_ns.items()}
        return Round(*times_us, batch, whole_us, stepper.done, int(started), full_us, parts_us)

    def elapsed_ns(self) -> int:
        """A clock for parts of a step, which stands still in a pause and in a wait for a core."""
        elapsed_ns = self._wall_ns - self._delay_ns
        if not self.running:
            return elapsed_ns
        waited_ns = 0 if self._has_processes else self.clock.delay_ns() - self._started[0]
        return elapsed_ns + self.clock.wall_ns() - self._started[2] - waited_ns

    def wait_for_device_ns(self) -> int:
        began_ns = self.clock.wall_ns()
        self._device.synchronize()
        return self.clock.wall_ns() - began_ns

    def part(self, metric: str) -> AbstractContextManager[object]:
        """Within itself, as in a recursion, a part counts once."""
        return nullcontext() if metric in self.open_parts else _Part(self, metric)

    def paused(self) -> _Pause:
        return _Pause(self)

    def start(self) -> None:
        clock = self.clock
        self._device.synchronize()
        self.running = self._collector.active = True
        self._helpers_ns = clock.helpers_ns()
        # The wall clock is read innermost, so that it does not time the other readings.
        self._started = (clock.delay_ns(), clock.thread_ns(), clock.wall_ns())

    def stop(self) -> None:
        clock = self.clock
        self._device.synchronize()
        wall_ns = clock.wall_ns() - self._started[2]
        cpu_ns = clock.thread_ns() - self._started[1]
        delay_ns = clock.delay_ns() - self._started[0]
        self.running = self._collector.active = False
        if not self.ranks.several:  # their rule allows for waiting
            # A wait for a core that the step's own threads or processes hold is part of its time.
            own_ns = delay_ns if self._has_processes else clock.helpers_ns() - self._helpers_ns
            delay_ns -= max(0, own_ns)
        self._wall_ns += wall_ns
        self._cpu_ns += cpu_ns
        # A wait just outside the wall readings is not part of them.
        self._delay_ns += max(0, min(delay_ns, wall_ns - cpu_ns))


class _Part:
    def __init__(self, timer: Timer, metric: str) -> None:
        self._timer = timer
        self._metric = metric
        self._began_ns = 0

    def __enter__(self) -> None:
        self._timer.open_parts.add(self._metric)
        self._began_ns = self._timer.elapsed_ns()

    def __exit__(self, *exc_info: object) -> None:
        self._timer.parts_ns[self._metric] += self._timer.elapsed_ns() - self._began_ns
        self._timer.open_parts.discard(self._metric)


class _Pause:
    def __init__(self, timer: Timer) -> None:
        self._timer = timer

    def __enter__(self) -> None:
        self._timer.stop()

    def __exit__(self, *exc_info: object) -> None:
        self._timer.start()


def to_timing(rounds: Sequence[Round]) -> Timing:
    def digits(value: float) -> float:
        return float(f"{value:.5g}")

    metrics = dict.fromkeys(metric for timed in rounds for metric in timed.parts_us)
    parts = {metric: _part_us(rounds, metric) for metric in metrics}
    return Timing(
        parts_us={metric: list(map(digits, times_us)) for metric, (times_us, _) in parts.items()},
        uneven_parts=[metric for metric, (_, is_mean) in parts.items() if is_mean],
        wall_us=[digits(timed_round.wall_us) for timed_round in rounds],
        cpu_us=[digits(timed_round.cpu_us) for timed_round in rounds],
        delay_us=[digits(timed_round.delay_us) for timed_round in rounds],
        probes_us={PROBE: [digits(timed_round.probe_us) for timed_round in rounds]},
        batch=rounds[-1].batch,
        means_us=[digits(mean_us) for mean_us in _block_means_us(rounds)],
    )


def _part_us(rounds: Sequence[Round], metric: str) -> tuple[list[float], bool]:
    """Per step, and whether these are means, as for a part that only some steps run or dwell in."""
    times_us = [timed.parts_us.get(metric, 0.0) for timed in rounds]
    usual_us, mean_us = median(times_us), fmean(times_us, [timed.batch for timed in rounds])
    unusual = sum(not usual_us / _FAR < time_us < usual_us * _FAR for time_us in times_us)
    shows_in_mean = max(usual_us, mean_us) > UNEVEN * min(usual_us, mean_us)
    if all(times_us) and not (unusual >= _RECURRING and shows_in_mean):
        return times_us, False
    own = [r._replace(wall_us=us, delay_us=0) for r, us in zip(rounds, times_us, strict=True)]
    return list(_block_means_us(own)) or [mean_us], True


def _block_means_us(rounds: Sequence[Round]) -> Iterator[float]:
    steps, total_us = 0, 0.0
    for timed_round in rounds:
        steps, total_us = (
            steps + timed_round.batch,
            total_us + timed_round.net_us * timed_round.batch,
        )
        if steps >= BLOCK_STEPS:
            yield total_us / steps
            steps, total_us = 0, 0.0
