"""Builds a checkout's native code with the user's command, once for each state of its source."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import psutil

from pytest_opprof.oldcode.project import CACHES, Listing, digest, native_files
from pytest_opprof.oldcode.unpacking import make_real_folder

HOW_TO_BUILD = (
    "Say how to build the old code in its checkout, as in "
    '--opprof-build="python setup.py build_ext --inplace" or with the key opprof_build'
)
_PROGRESS_S = 20
_LOG_LINES = 25  # a compiler's error and the lines that lead to it
_INTERMEDIATE = (".o", ".obj", ".d", ".pyc")


class BuildError(Exception):
    """The message ends with the build's log."""


@dataclass(frozen=True)
class Build:
    command: str  # for the shell
    variables: Mapping[str, str]
    say: Callable[[str], None]

    def provide(
        self,
        checkout: Path,
        below: Path,
        files: Listing,
        cache: Path,
        name: str,
        share: Callable[[Path], None],
    ) -> None:
        """Puts these files' products into their checkout. `name` is for the progress line.

        The command runs in the folder `below` of a copy, which `share` gives the shared paths.
        """
        versions = sys.version, sys.platform, metadata.version("torch")
        identity = ascii((digest(native_files(files)), self.command, versions, str(cache)))
        home = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
        home.mkdir(parents=True, exist_ok=True)
        home.touch()
        # A library finds another by the path that it was built at, so that path must last.
        tree, done = home / "tree", home / "done"
        with filelock.FileLock(home / "lock"):
            if not done.exists():
                shutil.rmtree(tree, ignore_errors=True)
                shutil.copytree(checkout, tree, symlinks=True)
                share(tree)
                before = set(_files(tree))
                self._run(tree / below, home / "log", name)
                # A file of the commit that the build has rewritten may differ in the next commit.
                made = [path for path in _files(tree) if path not in before and _is_product(path)]
                _keep_only(tree, made)
                done.touch()
            _copy(tree, checkout, list(_files(tree)))

    def _run(self, cwd: Path, log: Path, name: str) -> None:
        self.say(f"building {name}: {self.command}")
        # So that "python" is pytest's own, even if its environment has not been activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), self.variables.get("PATH", "")])
        env = {**self.variables, "PATH": path, "PWD": str(cwd)}
        with log.open("wb") as output:
            streams: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": output,
                "stderr": output,
            }
            process = psutil.Popen(self.command, shell=True, cwd=cwd, env=env, **streams)
        try:
            waited_s = 0
            while (status := _wait(process)) is None:
                waited_s += _PROGRESS_S
                self.say(f"still building ({waited_s} s): {''.join(_last_lines(log, 1))[:100]}")
        finally:
            with suppress(psutil.Error):
                for running in (*process.children(recursive=True), process):
                    running.kill()
        if status:
            for line in _last_lines(log, _LOG_LINES):
                self.say(f"  {line}")
            errors = [line for line in _last_lines(log, _LOG_LINES) if "error" in line.lower()]
            first = f" ({errors[0].strip()[:200]})" if errors else ""
            raise BuildError(f"its build ended with status {status}{first}; the log is {log}")


def _wait(process: psutil.Popen) -> int | None:
    with suppress(psutil.TimeoutExpired):
        return int(process.wait(_PROGRESS_S) or 0)
    return None


def _last_lines(log: Path, count: int) -> list[str]:
    return log.read_text(errors="replace").strip().splitlines()[-count:]


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in CACHES]
        yield from (Path(folder, name).relative_to(root) for name in names)


def _is_product(path: Path) -> bool:
    """Not the copies of Python files under build/, which would be another commit's."""
    is_staged = path.parts[0] == "build" and path.suffix == ".py"
    return path.suffix not in _INTERMEDIATE and not is_staged


def _keep_only(tree: Path, paths: list[Path]) -> None:
    with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
        whole = tree.rename(Path(scratch, tree.name))
        tree.mkdir()
        _copy(whole, tree, paths)


def _copy(source: Path, target: Path, paths: list[Path]) -> None:
    for path in paths:
        if (source / path).exists() and not os.path.lexists(target / path):
            make_real_folder(target, (target / path).parent)
            shutil.copy2(source / path, target / path)
