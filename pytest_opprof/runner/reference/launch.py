"""How to start the other side's replicas."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_opprof.runner.config.settings import Settings
from pytest_opprof.runner.reference.checkout import Against, GitError, resolve, unpack
from pytest_opprof.runner.reference.redirect import Roots
from pytest_opprof.runner.replicas.process import Launch


def check_other_side(config: pytest.Config, settings: Settings) -> tuple[Against, str | None]:
    """The other side's files and interpreter. Raises UsageError if either is not there."""
    cwd = config.invocation_params.dir
    python = None
    if (given := settings.against_python) is not None:
        # Not resolved: a virtual environment's python is a link, and its target is another python.
        python = shutil.which(cwd / os.path.expanduser(given)) or shutil.which(given)
        if python is None:
            raise pytest.UsageError(
                f"--opprof-against-python={given} is not a program; give the path of a python "
                "that has pytest-opprof installed"
            )
    return resolve(settings.against, config.rootpath, cwd), python and os.path.abspath(python)


def describe_other_launch(
    config: pytest.Config, settings: Settings, this: Launch, scratch: Path
) -> Launch:
    against, python = check_other_side(config, settings)
    folder = against.folder or scratch / "other" / against.root.name
    if against.commit:
        try:
            unpack(against.root, against.commit, folder)
        except (GitError, OSError) as error:
            raise pytest.UsageError(f"could not unpack {settings.against}: {error}") from None
    roots = Roots(str(against.root), str(folder), same_python=python is None)

    def translate_argument(argument: str) -> str:
        option, equals, value = (
            argument.partition("=") if argument[:1] == "-" else ("", "", argument)
        )
        path, colons, test = value.partition("::")
        return option + equals + roots.translate(path) + colons + test

    start = this.start
    sys_path = [roots.translate(entry) for entry in start.sys_path]
    if python is not None:  # it has libraries of its own, and needs only the project's folders
        project = Roots(roots.this, str(scratch))
        pairs = zip(start.sys_path, sys_path, strict=True)
        sys_path = [theirs for ours, theirs in pairs if project.counterpart(ours)]
    env = {**this.env, "PYTHONDONTWRITEBYTECODE": "1"}
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] = os.pathsep.join(
            map(roots.translate, env["PYTHONPATH"].split(os.pathsep))
        )
    cwd = Path(roots.translate(str(this.cwd)))
    own_args = ["-o", f"cache_dir={scratch / 'cache'}"]
    # Or a configuration file above the other side would give its tests other ids.
    if os.path.isdir(rootdir := roots.translate(str(config.rootpath))):
        own_args.append(f"--rootdir={rootdir}")
    start = replace(
        start,
        args=[*own_args, *map(translate_argument, start.args)],
        sys_path=sys_path,
        files=[roots.translate(file) for file in start.files],
        roots=roots,
    )
    return Launch(python or this.python, cwd if cwd.is_dir() else folder, env, start)
