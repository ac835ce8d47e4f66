"""A replica's measurer: it times what the parent asks for, and runs any other step once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_opprof.marker import Options
from pytest_opprof.oldcode.installed import Packages
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.pacing import Pacer
from pytest_opprof.record.process_state import move_to_core
from pytest_opprof.record.recorder import Recorder
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.replicas.protocol import Finish, MeasurementRequest, Run, Start, Turn, Waiting
from pytest_opprof.run.measurer import Measurer


class UnderParent:
    """The parent holds the device lock and reports progress."""

    def __init__(self, guard: ProfilerGuard, root: Path) -> None:
        self.guard = guard
        self.code = UserCode(root)
        self.packages = Packages(())

    def lock(self, name: str) -> None:
        pass

    def say(self, phase: str) -> None:
        pass


class ReplicaMeasurer(Measurer):
    def __init__(
        self, start: Start, request: Run, host: UnderParent, wait: Callable[[Waiting], object]
    ) -> None:
        """`wait` tells the parent that this side is ready, and returns its answer."""
        super().__init__(
            request.test, host, start.defaults, work_only=start.work_only or request.untimed
        )
        self._request = request
        self._packages = host.packages
        self._asked = {asked.name: asked for asked in request.measurements}
        self._wait = wait

    def measure(
        self, name: str | None, options: Options, stepper: Stepper, reference: Stepper | None
    ) -> Steps[None]:
        asked = self._asked.get(name)
        if asked is None or not asked.wanted:
            for side in filter(None, (stepper, reference)):
                yield from side.once()
            return
        named = options.plan.device
        plan = dataclasses.replace(
            options.plan,
            device=named if named and named.startswith(asked.device or "cpu") else asked.device,
            threads=asked.threads,
            cold_cache=asked.cold_cache,
            profiler=options.plan.without_handlers().profiler,  # they have run in the parent
            ranges=None,
            explain=options.plan.explain and self._request.thorough,
            count_first_call=False,
            # Only a profile needs the step's size. On the CPU, timing takes none.
            may_watch_operators=options.plan.may_watch_operators
            and (self._request.profile or asked.device != "cpu"),
        )
        recorder = Recorder(
            plan,
            stepper,
            self._host,
            profile=self._request.profile,
            thorough=self._request.thorough,
            pace=None if self._work_only else functools.partial(self._pace, asked),
            reference=reference,
            wait_for_turn=self._wait_for_turn,
        )
        yield from self._record(asked.name, recorder)
        record = (measured := self.measured[asked.name]).record
        versions = self._packages.behind(measured.files)
        record.environment = replace(record.environment, packages=versions)

    def load(self, name: str | None, options: Options, path: Path, lanes: Sequence[str]) -> None:
        if name in self._asked and self._asked[name].wanted:
            super().load(name, options, path, lanes)

    def figures(self, name: str | None) -> tuple[Mapping[str, Any], str]:
        own = self.measured[name].figures if name in self.measured else {}
        parents = self._asked[name].figures if name in self._asked else {}
        return {**parents, **own}, "only one side has this measurement"

    def _wait_for_turn(self) -> None:
        """Before each step that gives device time, since a device's clock drifts too."""
        if self._request.in_turns:
            self._wait(Waiting(1))

    def _pace(self, asked: MeasurementRequest, pacer: Pacer) -> Steps[None]:
        pacer.may_be_uneven = asked.uneven
        yield from pacer.warm_up(asked.warm_steps)
        if not self._request.in_turns:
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
