"""How to start the old side's replicas."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from pytest_opprof.git.reading import own_environment
from pytest_opprof.runner.reference.redirect import Roots
from pytest_opprof.runner.replicas.main import LATE_PATH
from pytest_opprof.runner.replicas.process import Launch

#: What keeps the two sides' builds apart. These hold even if a conftest.py sets them.
_EXTENSIONS_VARIABLE, _COMPILE_TAG_VARIABLE = "TORCH_EXTENSIONS_DIR", "TORCH_COMPILE_CACHE_KEY_TAG"


def describe_old_launch(
    this: Launch,
    roots: Roots,
    rootdir: Path,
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
    own_variables = {_EXTENSIONS_VARIABLE: str(builds), _COMPILE_TAG_VARIABLE: builds.name}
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
    if os.path.isdir(other_rootdir := roots.translate(str(rootdir))):
        own_args.append(f"--rootdir={other_rootdir}")
    start = replace(
        start,
        args=[*own_args, *map(translate_argument, start.args)],
        sys_path=[*first, *map(roots.translate, sys_path)],
        files=[roots.translate(file) for file in start.files],
        roots=roots,
        variables=own_variables,
    )
    return Launch(
        python or this.python, cwd if cwd and cwd.is_dir() else Path(roots.other), env, start
    )
