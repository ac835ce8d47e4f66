"""A profile of the host's operators alone, around any steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_opprof.record.torch_private import profiler
from pytest_opprof.record.torch_private.dispatch import visible_custom_ops
from pytest_opprof.record.torch_private.dynamo import compiler_left_unimported
from pytest_opprof.record.torch_private.kineto_events import read_profile
from pytest_opprof.record.torch_private.profiler import ProfilerGuard, quiet_profiler_logs
from pytest_opprof.traces.events import Trace

__tracebackhide__ = True

_HOST = [profiler.ACTIVITIES["CPU"]]


class HostProfile:
    def __init__(self, guard: ProfilerGuard) -> None:
        self._guard = guard
        self._starts = guard.starts
        self._running = ExitStack()
        with guard.ours():
            self._profile = profiler.profile(activities=_HOST, record_shapes=True)

    def __enter__(self) -> HostProfile:
        with self._our_call():
            self._running.enter_context(visible_custom_ops())
            self._running.enter_context(self._profile)
        self._guard.give_way = self._stop
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop()

    def record_no_more(self) -> None:
        if self._guard.give_way == self._stop:
            with self._our_call():
                self._profile.toggle_collection_dynamic(False, _HOST)

    def read(self) -> Trace | None:
        """None if another profiler cut it short."""
        return read_profile(self._profile) if self._guard.starts == self._starts else None

    def _stop(self) -> None:
        self._guard.give_way = None
        with self._our_call():
            self._running.close()

    @contextmanager
    def _our_call(self) -> Iterator[None]:
        with self._guard.ours(), compiler_left_unimported(), quiet_profiler_logs():
            yield


def prime_profiler(guard: ProfilerGuard, activities: list[Any]) -> None:
    """From torch 2.13, a process whose first profile leaves the device out can never trace it."""
    with guard.ours(), compiler_left_unimported(), quiet_profiler_logs():
        profile = profiler.profile(activities=activities)
        with profile:
            # Or stopping would synchronise the device, and so take memory on it.
            setattr(profile.profiler, "use_device", None)  # noqa: B010 - it is typed as optional
