import os
import sys

import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings
from project import Project

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def project(pytester, monkeypatch, tmp_path_factory):
    # Other plugins are loaded only by the tests that are about them.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("OPPROF_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("CI", "GITHUB_ACTIONS", "KINETO_LOG_LEVEL"):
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
