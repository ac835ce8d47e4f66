"""The real clocks, out of reach of libraries that fake time."""

from __future__ import annotations

import os
import sys
import time

if sys.platform == "linux":
    import resource


#: Idle threads use no CPU time, and reading two clocks errs by a microsecond.
WOKE_NS = 100_000


class Clock:
    # Class attributes, because freezegun rewrites module-level aliases as well.
    wall_ns = staticmethod(time.perf_counter_ns)
    # Windows counts CPU time in ticks of 15.6 ms, so a step there is taken to compute throughout.
    thread_ns = staticmethod(
        time.perf_counter_ns if sys.platform == "win32" else time.thread_time_ns
    )
    process_ns = staticmethod(time.process_time_ns)
    date_s = staticmethod(time.time)  # as files have it
    real_s = staticmethod(time.monotonic)  # for housekeeping, which no figure depends on

    def __init__(self) -> None:
        try:
            self._schedstat: int | None = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._schedstat = None

    @staticmethod
    def other_threads_ns() -> int:
        """The CPU time that this process has used on all threads but this one."""
        return time.process_time_ns() - time.thread_time_ns()

    def helpers_ns(self) -> int:
        """The CPU time of other threads, and of child processes that have ended."""
        if sys.platform != "linux":  # it is needed only beside `delay_ns`
            return 0
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return self.other_threads_ns() + round(1e9 * (children.ru_utime + children.ru_stime))

    def delay_ns(self) -> int:
        """How long this thread has waited for a core so far. Only Linux says; 0 elsewhere."""
        if self._schedstat is None:
            return 0
        return int(os.pread(self._schedstat, 96, 0).split()[1])

    def close(self) -> None:
        if self._schedstat is not None:
            os.close(self._schedstat)
            self._schedstat = None
