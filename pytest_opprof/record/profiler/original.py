"""torch's own profiler, whatever a port to another device has put in its place.

torch_npu's `transfer_to_npu` replaces the class, its schedule, and two members of its enumeration.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity
from torch.profiler.profiler import profile, schedule

__all__ = ["ACTIVITIES", "own_activities", "profile", "schedule"]

ACTIVITIES: dict[str, ProfilerActivity] = dict(ProfilerActivity.__members__)


@contextmanager
def own_activities() -> Iterator[None]:
    """The profiler looks its members up by name whenever it starts."""
    now = {name: getattr(ProfilerActivity, name) for name in ACTIVITIES}
    replaced = {name: one for name, one in now.items() if not isinstance(one, ProfilerActivity)}
    for name in replaced:
        setattr(ProfilerActivity, name, ACTIVITIES[name])
    try:
        yield
    finally:
        for name, one in replaced.items():
            setattr(ProfilerActivity, name, one)
