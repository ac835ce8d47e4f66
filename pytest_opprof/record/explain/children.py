"""Looks into the processes that a step starts: what a new Python imports, and what a fork runs."""

from __future__ import annotations

import cProfile
import marshal
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import util
from pathlib import Path
from unittest import mock

from pytest_opprof.record.explain.user_code import Owner, UserCode, function_name
from pytest_opprof.record.stepper import Stepper, Steps
from pytest_opprof.traces.sites import Definition, PythonProfile, PythonTime

__tracebackhide__ = True

_MOST_ROWS = 250  # keeps a baseline small; torch brings about a hundred packages


def profile_children(stepper: Stepper, code: UserCode) -> Steps[PythonProfile]:
    """Only those that start and end within one step."""
    stepper.prepare()
    with tempfile.TemporaryDirectory(prefix="opprof-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("import_times.py"), folder / "sitecustomize.py")
        path = os.pathsep.join(filter(None, (name, os.environ.get("PYTHONPATH"))))
        forks = _Forks(folder, code)
        util.register_after_fork(forks, _Forks.begin)  # for as long as `forks` lives
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            yield from stepper.run()
        functions = [found for file in folder.glob("*.functions") for found in _read(file)]
        imports = [row for file in folder.glob("*.imports") for row in _imports(file, code)]
    totals: dict[str, PythonTime] = {}
    for row in (*imports, *(row for row, _ in functions)):
        so_far_us = totals[row.name].time_us if row.name in totals else 0
        totals[row.name] = row._replace(time_us=max(round(so_far_us + row.time_us, 1), 0.1))
    longest = sorted(totals.values(), key=lambda row: -row.time_us)[:_MOST_ROWS]
    return PythonProfile(longest, 0, 0.0, set(), {definition for _, definition in functions})


class _Forks:
    """Profiles each of multiprocessing's forks, such as a DataLoader's workers."""

    def __init__(self, folder: Path, code: UserCode) -> None:
        self._folder = folder
        self._code = code

    def begin(self) -> None:
        if self._folder.exists():
            util.Finalize(None, self._save, [profile := cProfile.Profile()], exitpriority=0)
            profile.enable()

    def _save(self, profile: cProfile.Profile) -> None:
        profile.disable()
        rows = []
        for entry in profile.getstats():
            if not isinstance(own := entry.code, str) and self._code.can_be_blamed(own.co_filename):
                name, place = (
                    function_name(own),
                    self._code.place(own.co_filename, own.co_firstlineno),
                )
                definition = Definition(name, place.source.rpartition(":")[0], own.co_filename)
                rows.append((PythonTime(name, *place, 1, 1e6 * entry.totaltime), definition))
        with suppress(OSError):  # it has outlived the step
            (self._folder / f"{os.getpid()}.functions").write_bytes(pickle.dumps(rows))


def _read(file: Path) -> list[tuple[PythonTime, Definition]]:
    with suppress(EOFError, pickle.UnpicklingError):  # it is still being written
        return list(pickle.loads(file.read_bytes()))
    return []


def _imports(file: Path, code: UserCode) -> Iterator[PythonTime]:
    """An installed package counts as a whole. Its first import ends last, and gives the line."""
    with suppress(EOFError, ValueError):
        for name, origin, importer, line, own_ns in marshal.loads(file.read_bytes()):
            is_own = origin and code.owner(origin) is Owner.USER
            module = name if is_own else name.partition(".")[0]
            yield PythonTime(f"import {module}", *code.place(importer, line), 1, own_ns / 1000)
