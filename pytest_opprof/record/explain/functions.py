"""Times Python functions with cProfile, for a slowdown that is in no operator."""

from __future__ import annotations

import cProfile
import re
import sys
from collections import defaultdict
from statistics import median
from types import CodeType
from typing import Any

from pytest_opprof.record.explain.code import Owner, UserCode
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.timing.clock import Clock
from pytest_opprof.trace.sites import PythonTime

__tracebackhide__ = True

_MOST_FUNCTIONS = 20
_COMPREHENSION = re.compile(r"(\.<locals>)?\.<(genexpr|listcomp|dictcomp|setcomp)>")
# As in "<built-in method numpy.array>" and "<method 'encode' of 'tokenizers.Tokenizer' objects>".
_BUILT_IN_PACKAGE = re.compile(r"(?:built-in method | of ')(\w+)\.")

_Code = CodeType | str  # cProfile gives a built-in function as text


def profile_functions(
    stepper: Stepper, steps: int, code: UserCode
) -> Steps[tuple[list[PythonTime], set[str]]]:
    """Each function's own time per step, longest first, and the files whose code ran."""
    files: set[str] = set()
    seen: dict[tuple[str, str], list[PythonTime]] = defaultdict(list)
    for _ in range(steps):
        profile = cProfile.Profile(Clock.wall_ns, 1e-3)
        stepper.prepare()
        profile.enable()
        try:
            yield from stepper.run()
        finally:
            profile.disable()
        entries = profile.getstats()
        files.update(filter(None, (_file(entry.code) for entry in entries)))
        for key, one in _own_times(entries, code).items():
            seen[key].append(one)
    functions = [
        ones[0]._replace(time_us=max(0.1, round(median(one.time_us for one in ones), 1)))
        for ones in seen.values()
        if len(ones) == steps
    ]
    return sorted(functions, key=lambda one: -one.time_us)[:_MOST_FUNCTIONS], files


def _file(code: _Code) -> str | None:
    if not isinstance(code, str):
        return code.co_filename
    named = _BUILT_IN_PACKAGE.search(code)
    return getattr(sys.modules.get(named[1]), "__file__", None) if named else None


def _own_times(entries: list[Any], code: UserCode) -> dict[tuple[str, str], PythonTime]:
    """A helper such as json.loads counts towards its caller, who can do something about it."""
    leading = _leading_to_user_or_torch(entries, code)
    times: dict[tuple[str, str], PythonTime] = {}
    # A function comes before the comprehensions inside it, and so lends them its line.
    for entry in sorted(entries, key=lambda one: len(getattr(one.code, "co_qualname", ""))):
        own = entry.code
        if (
            isinstance(own, str)
            or own not in leading
            or code.owner(own.co_filename) is Owner.HARNESS
        ):
            continue
        time_us = entry.inlinetime
        for call in entry.calls or ():
            if call.code not in leading:
                time_us += call.totaltime
            elif isinstance(call.code, str) and not _is_operator(call.code):
                time_us += call.inlinetime
        key = (own.co_filename, _COMPREHENSION.sub("", own.co_qualname))
        place = code.place(own.co_filename, own.co_firstlineno)
        library = "" if code.owner(own.co_filename) is Owner.USER else re.split("[/:]", place[0])[0]
        first = times.get(key) or PythonTime(key[1], *place, entry.callcount, 0.0, library)
        times[key] = first._replace(time_us=first.time_us + time_us)
    return times


def _leading_to_user_or_torch(entries: list[Any], code: UserCode) -> set[_Code]:
    callers: dict[_Code, list[_Code]] = defaultdict(list)
    pending: list[_Code] = []
    for entry in entries:
        own = entry.code
        for call in entry.calls or ():
            callers[call.code].append(own)
        if _is_operator(own) if isinstance(own, str) else code.owner(own.co_filename) is Owner.USER:
            pending.append(own)
    found = set(pending)
    while pending:
        fresh = set(callers[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _is_operator(built_in: str) -> bool:
    return "torch" in built_in
