"""Times Python functions with cProfile, and lines with the line_profiler extra."""

from __future__ import annotations

import cProfile
import importlib
import inspect
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

from pytest_opprof.model.work import BUSIEST_FUNCTIONS
from pytest_opprof.record.clock import Clock
from pytest_opprof.record.explain.user_code import Owner, UserCode, function_name
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.record.tracers import stopping_in_forks
from pytest_opprof.traces.sites import Call, Definition, PythonProfile, PythonTime

__tracebackhide__ = True

# As in "<built-in method numpy.array>" and "<method 'encode' of 'tokenizers.Tokenizer' objects>".
_BUILT_IN_PACKAGE = re.compile(r"(?:built-in method | of ')(\w+)\.")
_INDUCTOR_KERNEL = ".kernel.kernel>"  # ends the name of each one that it generates for the CPU
# Far past a clock's noise, so that a baseline names the same caller in every run.
_COSTLIER_CALL = 10
_LEAST_SHARE_OF_STEP = 0.1

_Code = CodeType | str  # cProfile gives a built-in function as text


def profile_functions(stepper: Stepper, steps: int, code: UserCode) -> Steps[PythonProfile]:
    """Each figure is the least of the steps', since a stall or a cache that fills only adds."""
    graphs, steps_us = [], []
    for _ in range(steps):
        profile = cProfile.Profile(Clock.wall_ns, 1e-3)
        stepper.prepare()
        began_ns = Clock.wall_ns()
        with stopping_in_forks(profile.disable):
            profile.enable()
            try:
                yield from stepper.run()
            finally:
                profile.disable()
        steps_us.append((Clock.wall_ns() - began_ns) / 1000)
        graphs.append(_CallGraph(list(map(_apart_by_file, profile.getstats())), code))
    tables = [graph.functions() for graph in graphs]
    functions = []
    for key in set(tables[0]).intersection(*tables):
        readings = [table[key] for table in tables]
        times_us = sorted(reading.time_us for reading in readings)
        noise_us = round(times_us[len(times_us) // 2] - times_us[0], 1)
        fewest = min(readings, key=lambda reading: (reading.python_calls, reading.time_us))
        functions.append(
            fewest._replace(time_us=max(0.1, round(times_us[0], 1)), noise_us=noise_us)
        )
    slowest = sorted(functions, key=lambda function: -function.time_us)[:BUSIEST_FUNCTIONS]
    busiest = sorted(functions, key=lambda function: (-function.python_calls, function.name))[
        :BUSIEST_FUNCTIONS
    ]
    return PythonProfile(
        list(dict.fromkeys(slowest + busiest)),
        min(graph.python_calls for graph in graphs),
        round(min(steps_us), 1),
        {file for graph in graphs for entry in graph.entries if (file := _file(entry))},
        {definition for graph in graphs for definition in graph.definitions()},
    )


def _apart_by_file(entry: Any) -> SimpleNamespace:
    """Equal functions in two files compare equal, unless the file is part of their names."""
    own = entry.code
    return SimpleNamespace(
        code=own if isinstance(own, str) else own.replace(co_name=own.co_filename + own.co_name),
        callcount=entry.callcount,
        inlinetime=entry.inlinetime,
        totaltime=entry.totaltime,
        calls=list(map(_apart_by_file, getattr(entry, "calls", None) or ())),
    )


class _CallGraph:
    """Charges what torch and Python's library do to the project or package that asked for it."""

    def __init__(self, entries: list[Any], code: UserCode) -> None:
        self.entries: dict[_Code, Any] = {entry.code: entry for entry in entries}
        self._code = code
        self._blamable = {
            own_code
            for own_code in self.entries
            if not isinstance(own_code, str) and code.can_be_blamed(own_code.co_filename)
        }
        self._callers: dict[_Code, Counter[_Code]] = defaultdict(Counter)
        self._asked_us: dict[_Code, dict[_Code, float]] = defaultdict(dict)  # by callee, caller
        self._step_us: float = sum(entry.inlinetime for entry in entries)
        for entry in entries:
            for call in entry.calls or ():
                self._callers[call.code][entry.code] += call.callcount
                self._asked_us[call.code][entry.code] = call.totaltime
        self._counted = [
            own_code
            for own_code in self.entries
            if not isinstance(own_code, str)
            and code.owner(own_code.co_filename) is not Owner.HARNESS
        ]
        self.python_calls: int = sum(self.entries[own_code].callcount for own_code in self._counted)

    def definitions(self) -> set[Definition]:
        return {
            Definition(
                function_name(own_code),
                self._call(own_code).source.rpartition(":")[0],
                own_code.co_filename,
            )
            for own_code in self._blamable
        }

    def functions(self) -> dict[tuple[str, str], PythonTime]:
        calls = self._calls_by_asker()
        leading = self._leading_to_blamable_or_operator()
        times: dict[tuple[str, str], PythonTime] = {}
        # A function comes before the comprehensions inside it, and so lends them its line.
        for own in sorted(self._counted, key=lambda own_code: len(own_code.co_qualname)):
            if own not in leading:
                continue
            entry = self.entries[own]
            time_us = entry.inlinetime
            for call in entry.calls or ():
                if call.code not in leading:
                    time_us += call.totaltime
                elif isinstance(call.code, str) and not _is_operator(call.code):
                    time_us += call.inlinetime
            key, place = (own.co_filename, function_name(own)), self._call(own)
            if key not in times:
                is_own = self._code.owner(own.co_filename) is Owner.USER
                library = "" if is_own else re.split("[/:]", place.source)[0]
                times[key] = PythonTime(*place, entry.callcount, 0.0, library, 0, self._way_to(own))
            so_far = times[key]
            times[key] = so_far._replace(
                time_us=so_far.time_us + time_us, python_calls=so_far.python_calls + calls[own]
            )
        return times

    def _call(self, own: CodeType) -> Call:
        return Call(function_name(own), *self._code.place(own.co_filename, own.co_firstlineno))

    def _asker(self, own: _Code, seen: set[_Code]) -> CodeType | None:
        """The nearest caller that can be blamed, along the edges with the most calls."""
        seen.add(own)
        for caller, _ in sorted(self._callers[own].items(), key=lambda e: (-e[1], _name(e[0]))):
            if caller in seen:
                continue
            if isinstance(caller, CodeType) and caller in self._blamable:
                return caller
            if found := self._asker(caller, seen):
                return found
        return None

    def _calls_by_asker(self) -> Counter[CodeType]:
        calls: Counter[CodeType] = Counter()
        for own in self._counted:
            asker = own if own in self._blamable else self._asker(own, set())
            calls[asker or own] += self.entries[own].callcount
        return calls

    def _way_to(self, own: CodeType) -> tuple[Call, ...]:
        way: list[CodeType] = [own]
        while asker := self._costly_caller(way) or self._asker(way[-1], set(way)):
            way.append(asker)
        return tuple(dict.fromkeys(map(self._call, reversed(way[1:]))))

    def _costly_caller(self, way: list[CodeType]) -> CodeType | None:
        """A caller that hands a shared helper far more than the others do, however seldom."""
        times_us, calls = self._asked_us[way[-1]], self._callers[way[-1]]
        caller = max(times_us, key=times_us.__getitem__, default="")
        if isinstance(caller, str) or caller not in self._blamable or caller in way:
            return None
        time_us, other_calls = times_us[caller], calls.total() - calls[caller]
        others_us = sum(times_us.values()) - time_us
        is_costlier = time_us * other_calls > _COSTLIER_CALL * others_us * calls[caller]
        matters = time_us > max(others_us, _LEAST_SHARE_OF_STEP * self._step_us)
        return caller if is_costlier and matters else None

    def _leading_to_blamable_or_operator(self) -> set[_Code]:
        operators = (
            entry for entry in self.entries if isinstance(entry, str) and _is_operator(entry)
        )
        pending: list[_Code] = [*self._blamable, *operators]
        found = set(pending)
        while pending:
            fresh = self._callers[pending.pop()].keys() - found
            found |= fresh
            pending += fresh
        return found


def _name(code: _Code) -> str:
    return code if isinstance(code, str) else code.co_qualname


def _file(code: _Code) -> str | None:
    if not isinstance(code, str):
        return code.co_filename
    named = _BUILT_IN_PACKAGE.search(code)
    return getattr(sys.modules.get(named[1]), "__file__", None) if named else None


def _is_operator(built_in: str) -> bool:
    return "torch" in built_in or built_in.endswith(_INDUCTOR_KERNEL)


def profile_lines(
    stepper: Stepper, functions: Sequence[Callable[..., Any]], code: UserCode
) -> Steps[list[PythonTime]]:
    profile = importlib.import_module("line_profiler").LineProfiler()
    for function in functions:
        profile.add_function(inspect.unwrap(getattr(function, "__func__", function)))
    stepper.prepare()
    tracer = sys.gettrace()
    profile.enable_by_count()
    try:
        yield from stepper.run()
    finally:
        profile.disable_by_count()
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)
    stats = profile.get_stats()
    return [
        PythonTime(
            name, *code.place(filename, line), hits, max(0.1, round(ticks * stats.unit * 1e6, 1))
        )
        for (filename, _, name), lines in stats.timings.items()
        for line, hits, ticks in sorted(lines)
    ]
