"""The pytest session inside a replica: it collects once, then runs tests as the parent asks."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pytest
from _pytest.runner import runtestprotocol

from pytest_opprof.fixture import MEASURERS
from pytest_opprof.oldcode.checkout import PlaceholderWatch, Supplied
from pytest_opprof.oldcode.imports import Redirect, redirect_children
from pytest_opprof.replicas import protocol
from pytest_opprof.replicas.protocol import Done, Ready, Request, Run, Start, Waiting
from pytest_opprof.run.body import measured_body
from pytest_opprof.run.outcome import stable_id
from pytest_opprof.run.startup import leave_results_alone

if TYPE_CHECKING:
    from pytest_opprof.run.measurer import Measurer

# A threshold, so that `gc.isenabled()` stays the project's own business.
_NEVER = 1 << 30


class HeldCollections:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()[0]
        gc.set_threshold(_NEVER)

    def resume(self) -> None:
        if gc.get_threshold()[0] == _NEVER:  # else the project has chosen its own
            gc.set_threshold(self._usual)


# The parent's arguments are reused, less whatever would write a file, ask a question, start
# workers or drop a test.
_NEUTRAL_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave")),
    **dict.fromkeys(("benchmark_compare", "benchmark_compare_fail", "benchmark_histogram")),
    "benchmark_cprofile": None,
    "cacheclear": False,
    "cov_source": [],
    "debug": None,
    "deselect": None,
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "htmlpath": None,
    "json_report": False,
    "keyword": "",
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
    "markexpr": "",
    "maxfail": 0,
    "numprocesses": 0,
    "pastebin": None,
    "report_log": None,
    "runxfail": True,  # no verdict is raised here, so the test would pass unexpectedly
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}


def serve(requests: IO[bytes], replies: IO[bytes]) -> int:
    start = protocol.receive(requests, Start)
    if start is None:
        return 0
    own_libraries = sys.path if start.roots and not start.roots.same_python else []
    sys.path[:] = [*start.sys_path, *own_libraries]
    # Our package is imported already, which pytest would warn about.
    args = ["-W", "ignore::pytest.PytestAssertRewriteWarning", *start.args]
    if start.in_pairs:
        redirect_children(start.roots)
    session = _Session(start, requests, replies)
    return pytest.main(args, plugins=[session, session.placeholders])


class _Session:
    def __init__(self, start: Start, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._collections = HeldCollections()
        self._start = start
        self._requests = requests
        self._replies = replies
        self._redirect = Redirect(start.roots) if start.roots else None
        if self._redirect:
            sys.meta_path.insert(0, self._redirect)
        other, supplied = (
            (start.roots.other, start.roots.supplied) if start.roots else ("", Supplied())
        )
        self.placeholders = PlaceholderWatch(Path(other), supplied)
        self._collected: list[pytest.Item] = []
        self._measurer: Measurer | None = None
        self._reports: list[pytest.TestReport] = []
        self._not_collected: dict[str, str] = {}  # why, by file or folder

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.known_args_namespace.cov_source = []  # pytest-cov starts this early
        leave_results_alone(early_config)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        options = {**_NEUTRAL_OPTIONS, **self._start.options, "basetemp": self._start.temp_dir}
        for name, value in options.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        config.args[:] = [file for file in self._start.files if os.path.exists(file)]
        config.stash[MEASURERS] = self._measurer_for
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        os.environ.update(self._start.variables)
        for name in ("lfplugin", "nfplugin"):  # they would overwrite the parent's cache
            session.config.pluginmanager.set_blocked(name)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._not_collected[report.nodeid] = _gist(report)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)  # a plugin that splits the tests among jobs may drop it later

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # Only now, as in the parent: the project's own set-up may decide which torch is imported.
        from pytest_opprof.record.devices import release_memory
        from pytest_opprof.record.process_state import GarbageCollector, seed_random_numbers
        from pytest_opprof.record.torch_private.dynamo import backward_compiled_afresh, preload
        from pytest_opprof.record.torch_private.profiler import ProfilerGuard
        from pytest_opprof.replicas.replica_measurer import ReplicaMeasurer, UnderParent

        if self._start.preload:
            preload()
        self._collections.resume()
        garbage = GarbageCollector()
        items = {stable_id(item): item for item in (*self._collected, *session.items)}
        with closing(ProfilerGuard()) as guard, backward_compiled_afresh():
            host = UnderParent(guard, session.config.rootpath)
            protocol.send(self._replies, Ready())
            while isinstance(request := protocol.receive(self._requests, Request), Run):
                self._measurer = ReplicaMeasurer(self._start, request, host, self._wait)
                if request.seed is not None:
                    seed_random_numbers(request.seed)
                done = self._run(request.test, items.get(request.test))
                done.missed = self.placeholders.missed
                self._measurer = None
                garbage.collect_if_grown()
                release_memory()
                if self._redirect:
                    done.leak, done.stale_build = (
                        self._redirect.leak(),
                        self._redirect.stale_build(),
                    )
                protocol.send(self._replies, done)
        # The parent waits for the exit, most of which would go on collecting torch's objects.
        gc.freeze()
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        # The next test is unknown until it is asked for. Naming the parent node as next keeps
        # wider fixtures, and those that the next test does not share are torn down here.
        item.session._setupstate.teardown_exact(item)
        self._reports = runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        with closing(self._measurer_for(item)), measured_body(item, self._measurer_for):
            return (yield)

    def _measurer_for(self, item: pytest.Item) -> Measurer:
        assert self._measurer is not None
        return self._measurer

    def _wait(self, waiting: Waiting) -> object:
        protocol.send(self._replies, waiting)
        return protocol.receive(self._requests, Request)

    def _run(self, test: str, item: pytest.Item | None) -> Done:
        if item is None:
            for place, error in self._not_collected.items():
                if place in ("", ".") or test.startswith((f"{place}::", f"{place}/")):
                    return Done(failure=f"could not be collected ({error})")
            return Done(
                failure="was not found; its id must be the same in every process", absent=True
            )
        # Through the hook, whose wrappers apply such things as the test's warning filters.
        self._reports = []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if not self._reports:
            return Done(failure="was taken over by another plugin")
        measured = list(self._measurer_for(item).measured.values())
        for report in self._reports:
            if report.failed or (report.skipped and not measured):
                return Done(failure=f"{report.outcome} ({_gist(report)})")
        return Done(measured)


def _gist(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or [""]
    line = (lines[0] if crash else lines[-1].removeprefix("E ")).strip()
    return str(line[:300].encode(errors="replace").decode())
