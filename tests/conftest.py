import gc
import itertools
import json
import os
import sys
from pathlib import Path

import forked_python
import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings
from project import Project
from trace_samples import save

from pytest_opprof.lanes.totals import summarise
from pytest_opprof.report.summary import to_json
from pytest_opprof.traces.readers import read_trace

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
forked_python.compile_templates_once()
_projects = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    seen, slow = set(), []
    for item in items if config.option.quick else ():
        if marker := item.get_closest_marker("slow"):
            if item.function in seen or not marker.kwargs.get("but_first_case"):
                slow.append(item)
            seen.add(item.function)
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    with forked_python.server(tmp_path_factory.mktemp("fork") / "socket") as address:
        yield address


@pytest.fixture
def project(request, pytester, monkeypatch, tmp_path_factory):
    if not request.node.get_closest_marker("real_start") and sys.platform == "linux":
        forked_python.install(request.getfixturevalue("fork_server"), monkeypatch.setattr)
    if next(_projects) % 40 == 0:
        gc.unfreeze()  # what earlier projects have frozen
    gc.collect()
    gc.freeze()  # or the plugin's own collections would go through all earlier tests' objects
    monkeypatch.setattr(gc, "get_freeze_count", forked_python.many_frozen)
    # Other plugins are loaded only by the tests that are about them.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("OPPROF_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    outer = [name for name in os.environ if name.startswith("PYTEST_XDIST_")]
    outer += [name for name in os.environ if name.startswith(("GITHUB_", "CI_MERGE_"))]
    for name in ("CI", "KINETO_LOG_LEVEL", *outer):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(sys.modules, "fake_time", raising=False)

    def forget_project_modules(snapshot):
        # pytester would forget every new module, and torch cannot be imported twice.
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if file.startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_project_modules)
    return Project(pytester, monkeypatch)


@pytest.fixture
def summary(tmp_path):
    """What `opprof summary --json` says of a file with this content."""

    def summary(content, lanes=()):
        path = content if isinstance(content, Path) else save(tmp_path / "trace", content)
        return json.loads(to_json(summarise(read_trace(path, lanes))))

    return summary


@pytest.fixture
def real_traces():
    if not (folder := os.environ.get("OPPROF_TRACES")):
        pytest.skip("set OPPROF_TRACES to a folder of recorded traces with a manifest.json")
    return Path(folder)
