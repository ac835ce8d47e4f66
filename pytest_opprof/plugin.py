"""The pytest entry: options, marker and fixture. Imports nothing heavy until asked."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_opprof.fixture import MEASURERS, Opprof
from pytest_opprof.marker import is_perf_test, options_for
from pytest_opprof.options import add_options, read_settings, wants_benchmarks
from pytest_opprof.run.startup import note_startup


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None]:
    note_startup(early_config)
    yield  # a conftest may be what loads pytest-benchmark
    if wants_benchmarks(early_config):
        from pytest_opprof.pytest_benchmark import flags

        if flags.find_original(early_config) is None:
            flags.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    if wants_benchmarks(config):
        from pytest_opprof.pytest_benchmark.takeover import take_over

        take_over(config, measuring=MEASURERS in config.stash or read_settings(config).enabled)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "perf(budget_us=None, tolerance=0.1, ...): measure this test under --opprof",
    )
    if MEASURERS in config.stash:  # a replica, which has brought its own
        return
    settings = read_settings(config)
    if settings.only:
        config.pluginmanager.register(_OnlyPerfTests(), "opprof-only")
    if config.option.opprof_strict and not settings.enabled:
        config.pluginmanager.register(_NothingToBeStrictAbout(), "opprof-idle")
    if (settings.enabled or settings.prune) and not config.option.help:
        from pytest_opprof.run.registration import register_plugins

        register_plugins(config, settings)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # Checked in every run, so that a typo does not wait for the one job that measures.
    if item.get_closest_marker("perf"):
        options_for(item)


@pytest.fixture
def opprof(request: pytest.FixtureRequest) -> Opprof:
    """Measures steps under --opprof, and runs each once without it."""
    measurers = request.config.stash.get(MEASURERS, None)
    return Opprof(request.node, measurers(request.node) if measurers else None)


class _OnlyPerfTests:
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not is_perf_test(item)])
        items[:] = filter(is_perf_test, items)


class _NothingToBeStrictAbout:
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # In addopts it is meant for the runs that measure, and must not fail the others.
        typed = "--opprof-strict" in session.config.invocation_params.args
        if typed and not (session.exitstatus or session.config.option.collectonly):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        line = "NOTHING WAS MEASURED: --opprof-strict needs --opprof"
        terminalreporter.write_line(line, yellow=True, bold=True)
