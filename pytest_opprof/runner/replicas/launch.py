"""How to start a replica that sees what this pytest process sees."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence

import pytest
from msgspec.structs import replace

from pytest_opprof.runner.config.settings import Settings
from pytest_opprof.runner.replicas.process import Launch
from pytest_opprof.runner.replicas.protocol import Start
from pytest_opprof.runner.startup import note_startup, starting_variables

# glibc's small-block caches keep a freed tensor from merging with its padding, so some processes
# cycle through twice as much memory as others. This can be set only as a process starts, so it
# suits pairs alone, where both sides are replicas.
_REUSE_FREED_BLOCKS = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
# Replicas start side by side but run tests one at a time, so a slow import is cheaper at the start.
_FEWEST_TESTS_TO_PRELOAD = 10


def describe_launch(
    config: pytest.Config, settings: Settings, items: Sequence[pytest.Item]
) -> Launch:
    seed = getattr(config.option, "randomly_seed", None)
    # Spelt out, since old code may be from before the project's configuration had them.
    plugin = config.pluginmanager.get_name(sys.modules["pytest_opprof.plugin"])
    own_args = ["-p", str(plugin), *["--opprof-benchmarks"] * settings.benchmarks]
    options: dict[str, object] = {"randomly_seed": seed} if isinstance(seed, int) else {}
    if settings.benchmarks:
        switches = (f"benchmark_{name}" for name in ("only", "skip", "disable", "enable"))
        options |= {name: config.getoption(name, None) for name in switches}
    start = Start(
        args=[*own_args, *map(os.fspath, config.invocation_params.args)],
        sys_path=note_startup(config).sys_path,
        files=sorted({str(item.path) for item in items}),
        temp_dir="",
        defaults=settings.defaults,
        work_only=settings.work_only,
        options=options,
        preload=len(items) >= _FEWEST_TESTS_TO_PRELOAD,
    )
    # pytest-cov's variables would switch coverage on in the replica.
    variables = starting_variables(config)
    env = {k: v for k, v in variables.items() if not k.startswith(("COV_CORE_", "COVERAGE_PROC"))}
    return Launch(sys.executable, config.invocation_params.dir, env, start)


def for_pairs(launch: Launch) -> Launch:
    env = {"GLIBC_TUNABLES": _REUSE_FREED_BLOCKS, **launch.env}
    return dataclasses.replace(launch, env=env, start=replace(launch.start, in_pairs=True))
