"""Extra steps, run after all measuring, that find out where in the user's code the work is."""

from __future__ import annotations

from contextlib import suppress

from pytest_opprof.record.explain.call_sites import find_sites
from pytest_opprof.record.explain.children import profile_children
from pytest_opprof.record.explain.functions import profile_functions, profile_lines
from pytest_opprof.record.explain.holders import find_holders
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.plan import Plan
from pytest_opprof.record.process_state import manual_gc, torch_threads
from pytest_opprof.record.recording import OTHER_PROCESSES, Recording
from pytest_opprof.record.stepper import OutOfSteps, Stepper, Steps
from pytest_opprof.record.torch_private.inductor import read_provenance
from pytest_opprof.record.torch_private.profiler import ProfilerGuard
from pytest_opprof.record.tracers import find_tracer

__tracebackhide__ = True

_MOST_EVENTS_PER_STEP = 75_000  # marking them triples the events, at 6 kB each
_SLOW_STEP_US = 50_000
_PYTHON_STEPS = 3


def fewest_steps(plan: Plan) -> int:
    return 2 + bool(plan.lines) if plan.explain else 1


def describe_error(purpose: str, error: Exception) -> str:
    first_line = str(error).partition("\n")[0][:200]
    return (
        f"the extra step that {purpose} raised {type(error).__name__}: {first_line}. "
        "perf(explain=False) leaves it out"
    )


def explain(
    plan: Plan, stepper: Stepper, recording: Recording, guard: ProfilerGuard, code: UserCode
) -> Steps[None]:
    with suppress(OutOfSteps):
        with torch_threads(plan.threads), manual_gc():
            yield from _explain(plan, stepper, recording, guard, code)
        if recording.later.leaks:  # with no object frozen, since those could not be searched
            steps = recording.later.watched_steps // 2 if recording.later.trace else 2
            recording.explained.holders = yield from find_holders(stepper, max(steps, 2), code)


def find_files(plan: Plan, stepper: Stepper, recording: Recording, code: UserCode) -> Steps[None]:
    """In place of explaining, since an upgrade of a package would otherwise go unnoticed."""
    if recording.timed.timing or find_tracer() is None:
        with suppress(OutOfSteps), torch_threads(plan.threads):
            recording.explained.files = (yield from profile_functions(stepper, 1, code)).files


def _explain(
    plan: Plan, stepper: Stepper, recording: Recording, guard: ProfilerGuard, code: UserCode
) -> Steps[None]:
    if len(recording.scheduled.cycles[-1].events) > plan.active * _MOST_EVENTS_PER_STEP:
        recording.notes.append(
            f"lines and modules are not named in a step of over {_MOST_EVENTS_PER_STEP:,} events"
        )
    else:
        steps = recording.later.steps_to_see_all
        steps = int(max(1, min(steps, stepper.left - fewest_steps(plan))))
        try:
            recording.explained.sites = yield from find_sites(
                stepper, steps, guard, code, no_data=recording.no_data
            )
        except OutOfSteps:
            raise
        except Exception as error:  # not all code bears a dispatch mode; a plain step follows
            recording.notes.append(describe_error("finds lines and modules", error))
        recording.explained.graph_lines = read_provenance(recording.scheduled.cycles, code)
    if recording.no_data and recording.explained.sites:  # nearly all its Python is torch's faking
        recording.explained.files = recording.explained.sites.files
    elif recording.timed.timing or find_tracer() is None:  # cProfile would displace another
        quick = not recording.timed.timing or recording.timed.timing.wall_us[-1] < _SLOW_STEP_US
        steps = _PYTHON_STEPS if quick and stepper.left > _PYTHON_STEPS else 1
        recording.explained.python = yield from profile_functions(stepper, steps, code)
        recording.explained.files = recording.explained.python.files
    if recording.timed.timing and recording.others.unseen == OTHER_PROCESSES:
        recording.explained.children = yield from profile_children(stepper, code)
    if recording.timed.timing and plan.lines:
        recording.explained.lines = yield from profile_lines(stepper, plan.lines, code)
