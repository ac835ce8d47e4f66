"""A rank's worker plugin. It joins the job once the tests are collected, which imports torch."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

import pytest
from _pytest.config import create_terminal_writer

from pytest_opprof.options import Settings
from pytest_opprof.run.baseline_server import Baselines
from pytest_opprof.run.launcher import Launch
from pytest_opprof.run.worker import WorkerPlugin

if TYPE_CHECKING:
    from pytest_opprof.run.session import WorkerSession
    from pytest_opprof.torchrun.meetings import Job


class RankWorkerPlugin(WorkerPlugin):
    def __init__(
        self, config: pytest.Config, settings: Settings, baselines: Baselines, launch: Launch
    ) -> None:
        settings = dataclasses.replace(settings, stored_only=True)
        super().__init__(config, settings, baselines, quiet=launch.rank > 0)
        self._launch = launch
        self._terminal_fd = os.dup(2)  # while pytest's capture is off
        config.add_cleanup(lambda: os.close(self._terminal_fd))
        self._job: Job | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Rank 0 speaks for all: another rank's failure is shown there, with its traceback."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and self._launch.rank:
            nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 - until the cleanup
            self._config.add_cleanup(nowhere.close)
            reporter._tw = create_terminal_writer(self._config, nowhere)

    @pytest.hookimpl(specname="pytest_collection_finish")
    def pytest_collection_finish_join(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly:
            from pytest_opprof.torchrun.rank_plugin import RanksPlugin

            plugin = RanksPlugin(session, self._settings, self._terminal_fd)
            self._config.pluginmanager.register(plugin, "opprof-ranks")
            self._job = plugin.job

    def _new_session(self, session: pytest.Session) -> WorkerSession:
        from pytest_opprof.torchrun.rank_session import RankSession

        assert self._job is not None
        return RankSession(
            session, self._settings, self._baselines, self._progress, self._pool, self._job
        )
