"""A replica's meter: it times what the parent asks for, and runs any other step once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pytest_opprof.record.recorder import Recorder
from pytest_opprof.record.rivals import Rivals
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.runner.marker import Options
from pytest_opprof.runner.meter import Meter
from pytest_opprof.runner.replicas.protocol import Run, Start


class _UnderParent:
    """The parent holds the device lock and reports progress."""

    def __init__(self, rivals: Rivals) -> None:
        self.rivals = rivals

    def lock(self, name: str) -> None:
        pass

    def say(self, phase: str) -> None:
        pass


class ReplicaMeter(Meter):
    def __init__(self, start: Start, request: Run, rivals: Rivals) -> None:
        host = _UnderParent(rivals)
        super().__init__(request.test, host, start.defaults, work_only=start.work_only)
        self._known = {known.name: known for known in request.known}

    def measure(self, name: str | None, options: Options, stepper: Stepper) -> Steps[None]:
        known = self._known.get(name)
        if known is None or not known.wanted:
            yield from stepper.once()
            return
        named = options.plan.device
        plan = dataclasses.replace(
            options.plan,
            device=named if named and named.startswith(known.device) else known.device,
            threads=known.threads,
            profiler={},  # the user's handlers have run in the parent
        )
        yield from self._record(name, Recorder(plan, stepper, self._host, profile=False))

    def figures(self, name: str | None) -> tuple[Mapping[str, Any], str]:
        known = self._known.get(name)
        return known.figures if known else {}, "the parent process has no such figure"
