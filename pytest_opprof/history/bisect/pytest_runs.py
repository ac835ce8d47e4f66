"""Answers a question by running pytest in unpacked commits. The repository is only read."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from pytest_opprof.history.bisect.order import FINDINGS, ORDER_VARIABLE, REFUSAL, Order
from pytest_opprof.history.bisect.readings import Answer, Question, read_result
from pytest_opprof.history.repository import find_shared_paths
from pytest_opprof.judge.result import Result
from pytest_opprof.oldcode.git import (
    make_real_folder,
    own_environment,
    place_in,
    unpack_as_repository,
)

_PLUGIN = "pytest_opprof.history.bisect.unpacked"
_EFFORTS = {"verdict": [], "pair": ["--opprof-runs=1"], "count": ["--opprof-work-only"]}
_CLEARED_KEYS = ("json", "markdown", "export", "against", "against_python", "against_package")
# A test's exception, a usage error, an unknown option, and a traceback's last line.
_ERROR = re.compile(r"(?:E   (?=\S)|ERROR: |.*: error: |(?=\w+Error: ))(.+)")
_TEARDOWN_S = 30  # after Ctrl-C; pytest gives each of its own processes 10 s


class Runs:
    def __init__(
        self, top: Path, cwd: Path, arguments: Sequence[str], copied: Sequence[str], scratch: Path
    ) -> None:
        self._top = top
        self._below = cwd.relative_to(top)
        self._arguments = arguments
        self._copied = copied  # paths below the top
        self._scratch = scratch
        self._shared = list(map(str, find_shared_paths(top, cwd)))
        self._homes: dict[tuple[str, tuple[str, ...]], Path] = {}  # each holds one checkout

    def answer(self, question: Question, limit_s: float | None) -> Answer:
        began_s = time.monotonic()
        commits = list(filter(None, (question.new, question.old)))
        folders = self._unpack(commits, question.todays)
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            run = Path(name)
            places = dict(zip(map(str, folders), commits, strict=True))
            order = Order(str(self._top), places, list(question.tests), self._shared)
            (run / "order.json").write_bytes(msgspec.json.encode(order))
            for folder in folders:
                make_real_folder(folder, folder / self._below)
            command = self._command(question, folders, run)
            env = self._environment(folders[0]) | {ORDER_VARIABLE: str(run / "order.json")}
            answer = _read(run, _run(command, folders[0] / self._below, env, run / "log", limit_s))
        for folder in folders:
            if (refusal := folder.with_name(REFUSAL)).exists():
                reason = refusal.read_text(encoding="utf-8")
                answer = Answer(trouble=reason, old_refused=folder != folders[0])
                refusal.unlink()
        answer.took_s = time.monotonic() - began_s
        return answer

    def _command(self, question: Question, folders: list[Path], run: Path) -> list[str]:
        command = [sys.executable, "-mpytest", "-p", _PLUGIN]
        command += [self._translate(argument, folders[0]) for argument in self._arguments]
        # Last, so that they win. Nothing is written where the user's own runs write.
        command += ["--opprof-only", "--continue-on-collection-errors", "--maxfail=0"]
        command += ["-q", "--color=no", "--tb=short", f"--opprof-baselines={run / 'baselines'}"]
        command += [f"--opprof-report={run / 'report.html'}", "-o", f"cache_dir={run / 'cache'}"]
        command += [f"--override-ini=opprof_{key}=" for key in _CLEARED_KEYS]
        if question.rootdir is not None:
            command.append(f"--rootdir={folders[0] / question.rootdir}")
        command += [f"--opprof-against={folder}" for folder in folders[1:]]
        return [*command, *_EFFORTS[question.effort]]

    def _environment(self, folder: Path) -> dict[str, str]:
        env = own_environment() | {"PWD": str(folder / self._below)}
        if given := env.get("PYTHONPATH"):  # which a test's own subprocesses follow
            entries = map(os.path.abspath, filter(None, given.split(os.pathsep)))
            env["PYTHONPATH"] = os.pathsep.join(self._translate(one, folder) for one in entries)
        return env

    def _translate(self, argument: str, folder: Path) -> str:
        """An absolute path into the work tree leads to the commit's file instead."""
        option, equals, value = (
            argument.partition("=") if argument[:1] == "-" else ("", "", argument)
        )
        file, colons, test = value.partition("::")
        if not (os.path.isabs(file) and (path := Path(file).resolve()).is_relative_to(self._top)):
            return argument
        return f"{option}{equals}{folder / path.relative_to(self._top)}{colons}{test}"

    def _unpack(self, commits: list[str], todays: tuple[str, ...]) -> list[Path]:
        """Only these stay on the disk."""
        wanted = [(commit, todays) for commit in commits]
        for key in self._homes.keys() - wanted:
            shutil.rmtree(self._homes.pop(key), ignore_errors=True)
        for key in set(wanted) - self._homes.keys():
            self._homes[key] = Path(tempfile.mkdtemp(dir=self._scratch))
            folder = place_in(self._homes[key], self._top)
            # The paired run then takes all of it for the project, and not just pytest's rootdir.
            unpack_as_repository(self._top, key[0], folder)
            missing = [one for one in self._conftests(todays) if not (folder / one).exists()]
            for path in (*self._copied, *todays, *missing):
                make_real_folder(folder, (folder / path).parent)
                _copy(self._top / path, folder / path)
        return [place_in(self._homes[key], self._top) for key in wanted]

    def _conftests(self, files: Sequence[str]) -> list[str]:
        paths = (up / "conftest.py" for file in files for up in PurePosixPath(file).parents)
        return [str(path) for path in paths if (self._top / path).is_file()]


def _copy(source: Path, target: Path) -> None:
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    target.unlink(missing_ok=True)  # a link would be written through
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    elif source.exists():
        shutil.copy(source, target)


def _run(
    command: list[str], cwd: Path, env: dict[str, str], log_path: Path, limit_s: float | None
) -> str | None:
    """What went wrong, if anything that pytest says did."""
    with log_path.open("w+", errors="replace") as log, open(os.devnull) as nothing:
        # In a session of its own, so that it gets Ctrl-C once, from here.
        process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=nothing, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            return f"pytest did not end within {limit_s:.0f} s"
        finally:
            process.send_signal(signal.SIGINT)  # nothing, if it has ended
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_TEARDOWN_S)
            finally:
                process.kill()
        log.seek(0)
        errors = [found[1] for line in log if (found := _ERROR.match(line))]
    if status == 5:
        return "no test with the perf marker or the opprof fixture was selected"
    return errors[-1][:300] if errors else f"pytest ended with status {status}" if status else None


def _read(run: Path, trouble: str | None) -> Answer:
    lines = (run / FINDINGS).read_bytes().splitlines() if (run / FINDINGS).exists() else []
    found = [msgspec.json.decode(line, type=tuple[str, Result]) for line in lines]
    readings = {reading.key: reading for reading in (read_result(one) for _, one in found)}
    rootdir = found[0][0] if found else None
    return Answer(readings=list(readings.values()), rootdir=rootdir, trouble=trouble)
