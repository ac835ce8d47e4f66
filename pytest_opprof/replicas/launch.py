"""How to start a replica: one that sees what this pytest process sees, or the old code."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_opprof.oldcode.git import own_environment
from pytest_opprof.oldcode.imports import Roots
from pytest_opprof.options import Settings
from pytest_opprof.record.plan import COMPILE_TAG_VARIABLE
from pytest_opprof.replicas.main import LATE_PATH
from pytest_opprof.replicas.pool import Interpreter, Launch
from pytest_opprof.replicas.protocol import Start
from pytest_opprof.run.startup import note_startup, starting_variables

_EXTENSIONS_VARIABLE = "TORCH_EXTENSIONS_DIR"
# glibc's small-block caches keep a freed tensor from merging with its padding, so some processes
# cycle through twice as much memory as others. This can be set only as a process starts, so it
# suits pairs alone, where both sides are replicas.
_REUSE_FREED_BLOCKS = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def describe_interpreter(config: pytest.Config) -> Interpreter:
    """This process's, before the project's code had run."""
    return as_interpreter(
        config.invocation_params.dir, starting_variables(config), note_startup(config).sys_path
    )


def as_interpreter(cwd: Path, variables: Mapping[str, str], sys_path: Sequence[str]) -> Interpreter:
    # pytest-cov's variables would switch coverage on in the replica.
    env = (
        item for item in variables.items() if not item[0].startswith(("COV_CORE_", "COVERAGE_PROC"))
    )
    return Interpreter(sys.executable, cwd, tuple(sorted(env)), tuple(sys_path))


def for_pairs(interpreter: Interpreter) -> Interpreter:
    env = {"GLIBC_TUNABLES": _REUSE_FREED_BLOCKS, **dict(interpreter.env)}
    return interpreter._replace(env=tuple(sorted(env.items())))


def launch_in(interpreter: Interpreter, start: Start) -> Launch:
    return Launch(interpreter.python, interpreter.cwd, dict(interpreter.env), start, interpreter)


def describe_start(
    config: pytest.Config, settings: Settings, items: Sequence[pytest.Item]
) -> Start:
    seed = getattr(config.option, "randomly_seed", None)
    # Spelt out, since old code may be from before the project's configuration had them.
    plugin = config.pluginmanager.get_name(sys.modules["pytest_opprof.plugin"])
    own_args = ["-p", str(plugin), *["--opprof-benchmarks"] * settings.benchmarks]
    options: dict[str, object] = {"randomly_seed": seed} if isinstance(seed, int) else {}
    if settings.benchmarks:
        switches = (f"benchmark_{name}" for name in ("only", "skip", "disable", "enable"))
        options |= {name: config.getoption(name, None) for name in switches}
    return Start(
        args=[*own_args, *map(os.fspath, config.invocation_params.args)],
        sys_path=note_startup(config).sys_path,
        files=sorted({str(item.path) for item in items}),
        options=options,
    )


def start_afresh(launch: Launch, variables: Mapping[str, str]) -> Launch:
    """For what only a process shows that has imported everything by itself."""
    return dataclasses.replace(
        launch, env={**launch.env, **variables}, interpreter=None, forks=False
    )


def describe_old_launch(
    this: Launch,
    roots: Roots,
    rootdir: Path | None,
    scratch: Path,
    builds: Path,
    python: str | None = None,
) -> Launch:
    """`builds` is a folder for C++ extensions, with a name that only this code has."""
    # Outside the project, a relative path would lead the old code to the user's files.
    cwd = roots.counterpart(this.cwd) if roots.this != roots.other else this.cwd

    def translate_argument(argument: str) -> str:
        option, equals, value = (
            argument.partition("=") if argument[:1] == "-" else ("", "", argument)
        )
        path, colons, test = value.partition("::")
        if not (cwd and cwd.is_dir()) and path and os.path.exists(this.cwd / path):
            path = os.path.abspath(this.cwd / path)
        return option + equals + roots.translate(path) + colons + test

    start = this.start
    # They keep the two sides' builds apart, even if a conftest.py sets them.
    own_variables = {_EXTENSIONS_VARIABLE: str(builds), COMPILE_TAG_VARIABLE: builds.name}
    env = {**own_environment(this.env), **own_variables}
    given = [
        os.path.abspath(this.cwd / one)
        for one in env.get("PYTHONPATH", "").split(os.pathsep)
        if one
    ]
    late = []
    sys_path = start.sys_path
    if python is not None:
        # It has libraries of its own, and needs only the project's folders. This side's
        # PYTHONPATH would hide those libraries, so it comes after them.
        late = [entry for entry in given if roots.translate(entry) == entry]
        project = Roots(roots.this, str(scratch))
        sys_path = [one for one in sys_path if project.counterpart(one) and one not in late]
        env[LATE_PATH] = os.pathsep.join(late)
    first = sorted(set(roots.overrides.values()))
    if given or first:
        own = (roots.translate(one) for one in given if one not in late)
        env["PYTHONPATH"] = os.pathsep.join([*first, *own])
    own_args = ["-o", f"cache_dir={scratch / 'cache'}"]
    # Or a configuration file above the other side would give its tests other ids.
    if rootdir and os.path.isdir(other_rootdir := roots.translate(str(rootdir))):
        own_args.append(f"--rootdir={other_rootdir}")
    start = replace(
        start,
        args=[*own_args, *map(translate_argument, start.args)],
        sys_path=[*first, *map(roots.translate, sys_path)],
        files=start.files and [roots.translate(file) for file in start.files],
        roots=roots,
        variables=own_variables,
    )
    cwd = cwd if cwd and cwd.is_dir() else Path(roots.other)
    return Launch(python or this.python, cwd, env, start, None if python else this.interpreter)
