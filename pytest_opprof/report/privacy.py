"""Keeps home folders and host names out of a report that will be passed around."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from pytest_opprof.traces.events import Trace

# A trace file may come from someone else's machine.
_ANY_HOME = r"(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[\w.-]+"
# torch and torch_npu name their output <host>_<pid>, then a time.
_WORKER = re.compile(r"(?<![\w.-])[\w.-]+_\d+(?=[._]\d{10,}(\.pt\.trace\.json|_ascend_pt))")


def without_host(text: str) -> str:
    return _WORKER.sub("worker", text) if "_pt" in text or ".pt." in text else text


def _home_pattern() -> re.Pattern[str]:
    home = os.path.expanduser("~")
    folders = {home, os.path.realpath(home)} if os.path.isabs(home) else set()
    # Containers often have "/" for a home, which hides nothing.
    folders = {folder.rstrip("/\\") for folder in folders if os.path.dirname(folder) != folder}
    spellings = {folder.replace("\\", sep) for folder in folders for sep in ("\\", "/", "\\\\")}
    choices = "|".join([*map(re.escape, sorted(spellings, key=len, reverse=True)), _ANY_HOME])
    return re.compile(rf"(?<![\w.])(?:{choices})(?![\w-])")


@dataclass(frozen=True)
class HomeHider:
    """Writes `~` for a home folder, and `worker` for the host in a trace's name."""

    _pattern: re.Pattern[str] = field(default_factory=_home_pattern)

    def text(self, text: str) -> str:
        return self._pattern.sub("~", without_host(text))

    def trace(self, trace: Trace) -> Trace:
        names = {name: self.text(name) for name in {event.name for event in trace.events}}
        return replace(
            trace,
            lanes=[
                replace(lane, process=self.text(lane.process), name=self.text(lane.name))
                for lane in trace.lanes
            ],
            events=[
                replace(event, name=names[event.name], args=self._value(event.args))
                if event.args or names[event.name] != event.name
                else event
                for event in trace.events
            ],
            device_model=self.text(trace.device_model),
            notes=[self.text(note) for note in trace.notes],
        )

    def _value(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        return self.text(str(value))
