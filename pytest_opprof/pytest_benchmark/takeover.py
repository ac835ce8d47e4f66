"""Takes pytest-benchmark's place for one run, and writes --benchmark-json's file.

Its plugin is removed and not extended, since it raises on any other fixture named `benchmark`. That
also leaves one way of working, whether or not it is installed.
"""

from __future__ import annotations

import json
import platform
from collections.abc import Generator
from typing import Any

import pytest

from pytest_opprof.baselines.machine import describe_environment
from pytest_opprof.fixture import MEASURERS, Opprof
from pytest_opprof.oldcode.git import describe_origin
from pytest_opprof.pytest_benchmark import hooks
from pytest_opprof.pytest_benchmark.benchmark_fixture import Benchmark, as_stats
from pytest_opprof.pytest_benchmark.flags import find_original, refuse_unsupported_flags
from pytest_opprof.report.files import write_whole

#: The teardown report's attribute. It holds the test's entry as JSON, which xdist can carry.
ATTRIBUTE = "opprof_benchmark"
_FORMAT_OF = "5.3.1"  # the version of pytest-benchmark whose file this follows
_REPLACING_HOOKS = ("generate_machine_info", "generate_commit_info", "generate_json")


class JsonFile:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # pytest-benchmark before 5.2 opens the file as it reads the flag.
        given = config.getoption("benchmark_json", None)
        self._path = config.invocation_params.dir / (
            given.name if hasattr(given, "write") else given
        )
        self._entries: dict[str, Any] = {}
        self._error = ""
        for name in _REPLACING_HOOKS:
            if (hook := self._hook(name)) and hook.get_hookimpls():
                raise pytest.UsageError(
                    f"--opprof-benchmarks does not support the hook {hook.name}; use "
                    f"{hook.name.replace('generate', 'update')}, or drop --benchmark-json"
                )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := report.__dict__.pop(ATTRIBUTE, None):
            self._entries[report.nodeid] = json.loads(entry)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        try:
            write_whole(self._path, [json.dumps(self._document(), indent=1, default=repr).encode()])
        except OSError as error:
            self._error = f"ERROR: could not write {self._path}: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._error:
            terminalreporter.write_line(self._error, red=True, bold=True)

    def _document(self) -> dict[str, Any]:
        names = ("node", "machine", "system", "release", "python_implementation", "python_version")
        machine = {name: getattr(platform, name)() for name in names}
        machine["cpu"] = {"brand_raw": describe_environment("", "").cpu_model}
        origin = describe_origin(self._config.rootpath)
        commit = {
            "id": origin.get("commit", "unversioned"),
            "time": origin.get("commit_date"),
            "branch": origin.get("branch"),
            "project": self._config.rootpath.name,
        }
        benchmarks = [entry for _, entry in sorted(self._entries.items())]
        document = {
            "machine_info": machine,
            "commit_info": commit,
            "benchmarks": benchmarks,
            "datetime": origin["date"],
            "version": _FORMAT_OF,
        }
        for name, arguments in (
            ("update_machine_info", {"machine_info": machine}),
            ("update_commit_info", {"commit_info": commit}),
            ("update_json", {"benchmarks": [*map(as_stats, benchmarks)], "output_json": document}),
        ):
            if hook := self._hook(name):
                hook(config=self._config, **arguments)
        return document

    def _hook(self, name: str) -> Any:
        return getattr(self._config.hook, f"pytest_benchmark_{name}", None)


_FIXTURE: pytest.StashKey[Benchmark] = pytest.StashKey()


def take_over(config: pytest.Config, *, measuring: bool) -> None:
    """Call before any plugin is configured. A run that does not measure keeps the original."""
    if original := find_original(config):
        if not measuring:
            return
        config.pluginmanager.unregister(original)
    else:
        config.pluginmanager.add_hookspecs(hooks)
    refuse_unsupported_flags(config)
    config.pluginmanager.register(_BenchmarkPlugin(), "opprof-benchmarks")
    if config.getoption("benchmark_json", None) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(JsonFile(config), "opprof-benchmark-json")


class _BenchmarkPlugin:
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "benchmark(group=None, ...): as in pytest-benchmark")

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest, opprof: Opprof) -> Benchmark:
        """pytest-benchmark's fixture, measured by pytest-opprof."""
        item, measurers = request.node, request.config.stash.get(MEASURERS, None)
        fixture = item.stash[_FIXTURE] = Benchmark(item, opprof, measurers and measurers(item))
        return fixture

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        only, skip = (
            config.getoption("benchmark_only", None),
            config.getoption("benchmark_skip", None),
        )
        flag = "--benchmark-only" if only else "--benchmark-skip"
        for item in items if only or skip else ():
            if ("benchmark" in getattr(item, "fixturenames", ())) != only:
                item.add_marker(pytest.mark.skip(reason=flag))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "teardown" and (fixture := item.stash.get(_FIXTURE, None)):
            del item.stash[_FIXTURE]  # it holds the step's result and the trace
            if item.config.getoption("benchmark_json", None) and (entry := fixture.entry()):
                setattr(report, ATTRIBUTE, json.dumps(entry, default=repr, skipkeys=True))
        return report
