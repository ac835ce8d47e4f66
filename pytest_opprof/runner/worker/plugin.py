"""The plugin in the process that runs tests: it measures, judges, and fails the test."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING

import pytest

from pytest_opprof.runner.api.fixture import METERS
from pytest_opprof.runner.config.marker import is_perf_test
from pytest_opprof.runner.config.settings import Settings
from pytest_opprof.runner.outcome import ATTRIBUTE
from pytest_opprof.runner.worker.progress import Progress
from pytest_opprof.store.folder import Stored

if TYPE_CHECKING:
    from pytest_opprof.runner.worker.measurer import Meter
    from pytest_opprof.runner.worker.session import Bench

__tracebackhide__ = True


class Gate:
    def __init__(
        self, config: pytest.Config, settings: Settings, load: Callable[[str], dict[str, Stored]]
    ) -> None:
        self._config = config
        self._settings = settings
        self._load = load
        self._progress = Progress(quiet=config.get_verbosity() < -1)
        self._bench: Bench | None = None
        config.stash[METERS] = self._meter_for

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly and any(map(is_perf_test, session.items)):
            self._open_bench(session)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if self._bench is None:
            return (yield)
        with self._bench.setting_up():
            return (yield)

    # Innermost, so that other plugins' wrappers see a verdict as the test's own failure.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            if self._bench is None:
                yield
            else:
                with self._bench.calling(item):
                    yield
        except BaseException as error:
            if self._bench is not None:
                self._bench.conclude(item, error)
            raise
        if self._bench is not None:
            self._bench.conclude(item, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # Teardown is reported once per attempt. The call is reported again for every subtest.
        if call.when == "teardown" and self._bench and (outcome := self._bench.finish_test()):
            setattr(report, ATTRIBUTE, outcome)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._bench is not None:
            with closing(self._bench):
                self._bench = None

    def pytest_unconfigure(self) -> None:
        self.pytest_sessionfinish()
        self._progress.close()

    def _meter_for(self, item: pytest.Item) -> Meter:
        return self._open_bench(item.session).meter_for(item)

    def _open_bench(self, session: pytest.Session) -> Bench:
        if self._bench is None:
            # Imports torch, which an xdist controller never needs.
            from pytest_opprof.runner.worker.session import Bench

            self._bench = Bench(session, self._settings, self._load, self._progress)
        return self._bench
