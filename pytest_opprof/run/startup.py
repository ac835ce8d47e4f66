"""What must be done before any conftest.py has run. It is cheap, since every pytest run pays."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_opprof.options import intended_result_files

_WORKER_KEY = "opprof_variables"


@dataclass
class _Startup:
    variables: dict[str, str]
    sys_path: list[str]
    results_are_ours: bool = True  # to remove, if the run ends before it has replaced them


_STARTUP: pytest.StashKey[_Startup] = pytest.StashKey()


def note_startup(config: pytest.Config) -> _Startup:
    if _STARTUP not in config.stash:
        config.stash[_STARTUP] = _Startup(dict(os.environ), list(map(os.fspath, sys.path)))
        config.add_cleanup(lambda: _remove_stale_results(config))
    return config.stash[_STARTUP]


def leave_results_alone(config: pytest.Config) -> None:
    """They are this run's by now, or another process writes them."""
    note_startup(config).results_are_ours = False


def _remove_stale_results(config: pytest.Config) -> None:
    """After a usage error or a broken conftest.py, an earlier run's would pass for this one's."""
    for path in intended_result_files(config) if note_startup(config).results_are_ours else ():
        from pytest_opprof.report.files import is_stream

        with suppress(OSError):
            if not is_stream(path):
                path.resolve().unlink()


def starting_variables(config: pytest.Config) -> dict[str, str]:
    """The environment without what the project's code has set, since old code must not get that."""
    variables = note_startup(config).variables
    if _is_the_pytest_command(config):  # then even a plugin that loaded before ours is undone
        import psutil

        variables = psutil.Process().environ()
    variables = variables | getattr(config, "workerinput", {}).get(_WORKER_KEY, {})
    # These choose the hardware, often by xdist's worker, and both sides need the same.
    variables |= {
        k: v for k, v in os.environ.items() if "_VISIBLE_" in k or k == "ZE_AFFINITY_MASK"
    }
    return {name: value for name, value in variables.items() if value is not None}


def tell_worker(node: Any) -> None:
    """An xdist worker on this host inherits what the project has set in the controller."""
    if node.gateway.spec.popen:
        before = starting_variables(node.config)
        names = (before.keys() | os.environ.keys()) - node.gateway.spec.env.keys()
        changed = {name for name in names if before.get(name) != os.environ.get(name)}
        node.workerinput[_WORKER_KEY] = {name: before.get(name) for name in changed}


def _is_the_pytest_command(config: pytest.Config) -> bool:
    """And not a program that calls pytest, whose own variables are meant for every process."""
    args = list(config.invocation_params.args)
    program, *rest = sys.orig_argv[-len(args) - 1 :] or [""]
    return Path(program).stem in ("pytest", "-mpytest") and rest == args
