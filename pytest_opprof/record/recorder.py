"""One measurement in one process. The worker, a replica and a rank all record through this."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from pytest_opprof.model.metrics import REGION
from pytest_opprof.record.pacing import MIN_ROUNDS, Turns
from pytest_opprof.record.passes import FEWEST_TIMED, PASSES, Bench, Host, take_first_steps
from pytest_opprof.record.plan import DeviceAbsent, Pass, Plan, Unmeasurable
from pytest_opprof.record.process_state import settle_allocator, torch_threads
from pytest_opprof.record.ranks import ONE_PROCESS, Ranks
from pytest_opprof.record.recording import Recording, RegionLimits
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps
from pytest_opprof.record.timer import Timer
from pytest_opprof.record.torch_private.fake import explain_missing_data

__tracebackhide__ = True


def empty_recording(unmeasured_reason: str | None = None) -> Recording:
    return Recording(str(torch.__version__).partition("+")[0], unmeasured_reason)


class Recorder:
    def __init__(
        self,
        plan: Plan,
        passes: Iterable[Pass],
        steppers: Sequence[Stepper],
        host: Host,
        turns: Turns | None = None,
        ranks: Ranks = ONE_PROCESS,
    ) -> None:
        self.recording = empty_recording()
        self._bench = Bench(plan, passes, steppers, self.recording, host, turns or Turns(), ranks)

    @property
    def plan(self) -> Plan:
        return self._bench.plan

    def run(self) -> Steps[None]:
        """May be closed at any step; `recording` then holds what was finished."""
        recording, bench = self.recording, self._bench
        self._keep_spare_steps()
        try:
            settle_allocator()
            with torch_threads(self.plan.threads):
                recording.threads = torch.get_num_threads()
                yield from take_first_steps(bench)
                yield from self._run_passes(spare=False)
                yield from bench.ranks.agree()
        except OutOfSteps:
            pass
        except Unmeasurable as error:
            recording.unmeasured_reason = str(error)
            recording.device_absent = isinstance(error, DeviceAbsent)
            bench.ranks.give_up(str(error))
            # The test still gets its result.
            for stepper in bench.steppers:
                if not stepper.done:
                    yield from stepper.once()
        except Exception as error:
            recording.unmeasured_reason = f"a step raised {type(error).__name__}"
            explain_missing_data(error)
            raise
        finally:
            recording.steps = bench.stepper.done
            recording.unmeasured_reason = recording.unmeasured_reason or self._conclude()

        bench.stepper.limit = self.plan.max_steps or math.inf
        if not recording.unmeasured_reason:
            yield from self._run_passes(spare=True)
        with suppress(OutOfSteps):
            yield from bench.stepper.step_for_result()
        yield from bench.ranks.finish()

    @property
    def running_timer(self) -> Timer | None:
        return self._bench.timed.running

    def region(self, name: str, limits: RegionLimits) -> AbstractContextManager[object]:
        if any(limit is not None for limit in limits) or name not in self.recording.regions:
            self.recording.regions[name] = limits
        if profiler := self._bench.profiles.running:
            return profiler.region(name)
        # On a device its time comes from the profile, since the host does not wait for kernels.
        timer = None if self.recording.has_kernels else self.running_timer
        return timer.part(REGION + name) if timer else nullcontext()

    def unprofiled(self) -> AbstractContextManager[object]:
        profiler = self._bench.profiles.running
        return profiler.unprofiled() if profiler else nullcontext()

    def paused(self) -> AbstractContextManager[object]:
        bench = self._bench
        if profiler := bench.profiles.running:
            return profiler.paused()
        if timer := bench.timed.running:
            return timer.paused()
        return nullcontext() if bench.stepper.done else bench.first_steps.paused()

    def _run_passes(self, *, spare: bool) -> Steps[None]:
        for name, procedure in PASSES.items():
            if name in self._bench.passes and bool(procedure.spare_steps) == spare:
                self._bench.host.say(procedure.phase)
                yield from procedure.run(self._bench)

    def _keep_spare_steps(self) -> None:
        if (steps := self.plan.max_steps) is None:
            return
        needs = (PASSES[name].spare_steps for name in self._bench.passes)
        wanted = sum(need(self.plan) for need in needs if need)
        spare = steps - self.plan.scheduled_steps - FEWEST_TIMED
        for stepper in self._bench.steppers:
            stepper.limit = steps - wanted if spare >= wanted else steps

    def _conclude(self) -> str | None:
        """Keeps the timed rounds. Says so if there were too few steps."""
        recording, bench = self.recording, self._bench
        needs_profile = Pass.COUNTS in bench.passes or bench.device.has_kernels
        lacks_profile = needs_profile and not recording.scheduled.cycles
        if lacks_profile or (bench.is_timed and not bench.timed.complete):
            recording.too_few_steps = True
            needed = max(bench.fewest_steps, recording.steps + MIN_ROUNDS)
            if bench.stepper.left < 1:
                advice = f"raise max_steps to {needed} or more"
            else:
                advice = "pass items that can be iterated again, such as a list, and do not break"
            return f"too few steps: {recording.steps} finished; {advice}"
        if bench.timed.complete:
            recording.notes += bench.clock_watch.notes()
            bench.timed.keep()
        return None
