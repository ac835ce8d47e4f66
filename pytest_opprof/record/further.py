"""Looks past the schedule's steps: at other threads, at later steps, and at other processes."""

from __future__ import annotations

from pytest_opprof.record.collectives import process_group_backend
from pytest_opprof.record.later_steps import LaterSteps
from pytest_opprof.record.plan import OTHER_THREADS
from pytest_opprof.record.stepper import Steps
from pytest_opprof.record.threads import count_other_threads

__tracebackhide__ = True


def look_further(later: LaterSteps, *, timed: bool, in_job: bool) -> Steps[None]:
    recording, stepper, profiles = later.recording, later.stepper, later.profiles
    uncounted = profiles.last.uncounted  # beside the schedule's steps
    backend = process_group_backend()
    has_peers = backend not in (None, "fake")  # and threads of torch's that talk to them
    threaded = recording.threads > 1 or recording.has_kernels or has_peers
    if backend == "fake" and timed:
        recording.notes.append("the fake process group sends nothing, so the time leaves that out")
    if uncounted.threads_were_busy and not threaded:
        recording.unseen = OTHER_THREADS
    try:
        if not recording.threads_known:
            yield from count_other_threads(recording, stepper, profiles, torch_has_threads=threaded)
        yield from later.watch()
    finally:
        for note in uncounted.notes_on_processes(other_ranks=has_peers and not in_job):
            recording.unseen = "other processes"
            recording.notes.append(note)
