"""A replica's measurer: it times what the parent asks for, and runs any other step once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_opprof.marker import Options
from pytest_opprof.oldcode.installed import Packages
from pytest_opprof.record.devices import is_any_in_use, release_memory
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.pacing import Pacer, Turns
from pytest_opprof.record.plan import Pass
from pytest_opprof.record.process_state import (
    GarbageCollector,
    move_to_core,
    seed_random_numbers,
    shift_heap,
)
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.replicas.protocol import Finish, MeasurementRequest, Run, Turn, Waiting
from pytest_opprof.run.measurer import Measurer


class UnderParent:
    """The parent holds the device lock and reports progress."""

    def __init__(self, root: Path) -> None:
        self.guard = ProfilerGuard()
        self.code = UserCode(root)
        self.packages = Packages(())
        self._garbage = GarbageCollector()
        self._padding: list[object] = []

    def lock(self, name: str) -> None:
        pass

    def say(self, phase: str) -> None:
        pass

    def prepare_for(self, request: Run) -> None:
        if request.shift_heap:
            self._padding = shift_heap()
        if request.seed is not None:
            seed_random_numbers(request.seed)

    def tidy_up(self) -> None:
        self._garbage.collect_if_grown()
        release_memory()

    @property
    def holds_device(self) -> bool:
        return is_any_in_use()

    def close(self) -> None:
        self.guard.close()


#: Tells the parent that this side is ready, and returns its answer.
Wait = Callable[[Waiting], object]


class ReplicaMeasurer(Measurer):
    def __init__(self, request: Run, host: UnderParent, wait: Wait) -> None:
        work_only = Pass.TIME not in request.passes
        super().__init__(request.test, host, request.defaults, work_only=work_only)
        self._request = request
        self._packages = host.packages
        self._asked = {asked.name: asked for asked in request.measurements or ()}
        self._wait = wait

    def measure(
        self, name: str | None, options: Options, steppers: Sequence[Stepper]
    ) -> Steps[None]:
        if self._request.measurements is None:
            name = self._begin(name, options)
            yield from self._record(name, options, self._request.passes, steppers)
        elif (asked := self._asked.get(name)) and asked.wanted:
            yield from self._measure_again(asked, options, steppers)
        else:
            for stepper in steppers:
                yield from stepper.once()
            return
        record = (measured := self.measured[name]).record
        if measured.files:
            versions = self._packages.behind(measured.files)
            record.environment = replace(record.environment, packages=versions)

    def load(self, name: str | None, options: Options, path: Path, lanes: Sequence[str]) -> None:
        if self._request.measurements is None or (name in self._asked and self._asked[name].wanted):
            super().load(name, options, path, lanes)

    def figures(self, name: str | None) -> tuple[Mapping[str, Any], str]:
        own = self.measured[name].figures if name in self.measured else {}
        parents = self._asked[name].figures if name in self._asked else {}
        return {**parents, **own}, "only one side has this measurement"

    def _measure_again(
        self, asked: MeasurementRequest, options: Options, steppers: Sequence[Stepper]
    ) -> Steps[None]:
        passes = self._request.passes
        # Only a profile needs the step's size. On the CPU, timing takes none.
        profiles = Pass.COUNTS in passes or asked.device != "cpu"
        plan = dataclasses.replace(
            options.plan.again_on(asked.device),
            threads=asked.threads,
            cold_cache=asked.cold_cache,
            may_watch_operators=options.plan.may_watch_operators and profiles,
        )
        turns = _Turns(asked, self._wait if self._request.in_turns else None)
        options = dataclasses.replace(options, plan=plan)
        yield from self._record(asked.name, options, passes, steppers, turns)


class _Turns(Turns):
    def __init__(self, asked: MeasurementRequest, wait: Wait | None) -> None:
        self._asked = asked
        self._wait = wait

    def wait(self) -> None:
        if self._wait:
            self._wait(Waiting(1))

    def pace(self, pacer: Pacer) -> Steps[None]:
        asked = self._asked
        pacer.may_be_uneven = asked.uneven
        yield from pacer.warm_up(asked.warm_steps)
        if self._wait is None:
            yield from pacer.run()
            return
        timer = pacer.timers[0]
        waiting = Waiting(timer.batch)
        while isinstance(turn := self._wait(waiting), Turn):
            if asked.threads == 1:
                move_to_core(turn.core)
            timer.batch = turn.batch
            yield from pacer.turn(rewarm=not asked.uneven or bool(timer.prefetching))
            last = timer.rounds[-1]
            waiting = Waiting(last.batch, last.net_us)
        if isinstance(turn, Finish) and turn.time_alone:
            yield from pacer.run()
