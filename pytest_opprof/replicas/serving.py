"""The inside of a further process: it imports torch, collects once, and runs tests on request."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import traceback
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from pytest_opprof.fixture import MEASURERS
from pytest_opprof.marker import is_perf_test
from pytest_opprof.oldcode.checkout import PlaceholderWatch, Supplied
from pytest_opprof.oldcode.imports import Redirect, redirect_children
from pytest_opprof.options import read_settings
from pytest_opprof.record.clock import Clock
from pytest_opprof.replicas.forking import Channel, ImportWatch, can_fork, end_fork, open_files
from pytest_opprof.replicas.protocol import (
    Done,
    Import,
    Ready,
    Request,
    Run,
    Start,
    Suite,
    Unfit,
    Waiting,
)
from pytest_opprof.run.body import measured_body
from pytest_opprof.run.outcome import stable_id
from pytest_opprof.run.startup import leave_results_alone

if TYPE_CHECKING:
    from pytest_opprof.replicas.replica_measurer import UnderParent
    from pytest_opprof.run.measurer import Measurer

# A threshold, so that `gc.isenabled()` stays the project's own business.
_NEVER = 1 << 30


class _HeldCollections:
    """Collecting garbage is a fifth of the time that importing takes."""

    def __init__(self) -> None:
        self._usual = gc.get_threshold()[0]
        gc.set_threshold(_NEVER)

    def resume(self) -> None:
        if gc.get_threshold()[0] == _NEVER:  # else the project has chosen its own
            gc.set_threshold(self._usual)


# The parent's arguments are reused, less whatever would write a file, ask a question or start
# workers.
_NEUTRAL_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave")),
    **dict.fromkeys(("benchmark_compare", "benchmark_compare_fail", "benchmark_histogram")),
    "benchmark_cprofile": None,
    "cacheclear": False,
    "cov_source": [],
    "debug": None,
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "htmlpath": None,
    "json_report": False,
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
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
    channel, collections, files = Channel(requests, replies), _HeldCollections(), open_files()
    while isinstance(request := channel.receive(), Import):
        sys.path[:] = request.sys_path
        _import_torch(compiler=request.compiler)
        channel.send(Ready(can_fork(files)))
    if not isinstance(request, Start):
        end_fork(0)  # a root has nothing to clean up
    session = _Session(request, channel, collections)
    if channel.folder is None:
        return session.run()
    status = 1
    try:
        session.take_over_from_root(channel.folder)
        status = session.run()
    except Exception:
        traceback.print_exc()
    finally:
        end_fork(status)


def _import_torch(*, compiler: bool) -> None:
    importlib.import_module("pytest_opprof.replicas.replica_measurer")
    if compiler:
        from pytest_opprof.record.torch_private.dynamo import preload

        preload()


class _Session:
    def __init__(self, start: Start, channel: Channel, collections: _HeldCollections) -> None:
        self._collections = collections
        self._start = start
        self._channel = channel
        self._redirect = Redirect(start.roots) if start.roots else None
        self._imports: ImportWatch | None = None
        self._files: set[str] = set()
        other, supplied = (
            (start.roots.other, start.roots.supplied) if start.roots else ("", Supplied())
        )
        self._placeholders = PlaceholderWatch(Path(other), supplied)
        self._collected: list[pytest.Item] = []
        self._measurer: Measurer | None = None
        self._reports: list[pytest.TestReport] = []
        self._not_collected: dict[str, str] = {}  # why, by file or folder
        self._errors: list[str] = []

    def take_over_from_root(self, folder: Path) -> None:
        """Makes this fork what a process would be that was started for these tests."""
        from pytest_opprof.record.process_state import adopt_variables, seed_random_numbers

        start = self._start
        with (folder / "log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if self._redirect and self._redirect.comes_too_late():
            self._give_up_on_root()
        self._imports = ImportWatch(self._give_up_on_root)
        os.chdir(start.cwd)
        adopt_variables(start.env)
        seed_random_numbers(start.seed)
        sys.path_importer_cache.clear()

    def _give_up_on_root(self) -> NoReturn:
        self._channel.send(Unfit())
        end_fork(0)

    def run(self) -> int:
        start = self._start
        own_libraries = sys.path if start.roots and not start.roots.same_python else []
        sys.path[:] = [*start.sys_path, *own_libraries]
        if self._redirect:
            sys.meta_path.insert(0, self._redirect)
        redirect_children(start.roots)
        self._files = open_files()
        if self._imports:
            self._imports.begin()
        # Our package is imported already, which pytest would warn about.
        args = ["-W", "ignore::pytest.PytestAssertRewriteWarning", *start.args]
        return pytest.main(args, plugins=[self, self._placeholders])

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
        if self._start.files is not None:
            config.args[:] = filter(os.path.exists, self._start.files)
        config.stash[MEASURERS] = self._measurer_for
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        os.environ.update(self._start.variables)
        for name in ("lfplugin", "nfplugin"):  # they would overwrite the parent's cache
            session.config.pluginmanager.set_blocked(name)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._not_collected[report.nodeid] = _gist(report)
        if report.failed:
            self._errors.append(_gist(report))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)  # a plugin that splits the tests among jobs may drop it later

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self._imports:
            self._imports.end()
        # Only now, as in the parent: the project's own set-up may decide which torch is imported.
        from pytest_opprof.record.devices import is_any_in_use
        from pytest_opprof.record.torch_private.dynamo import backward_compiled_afresh
        from pytest_opprof.replicas.replica_measurer import UnderParent

        channel, own_folder = self._channel, self._channel.folder
        if self._redirect:
            self._redirect.leak()  # so that no fork has to look at these modules again
        self._collections.resume()
        with backward_compiled_afresh():
            suite = self._describe(session) if self._start.describe else None
            host = UnderParent(session.config.rootpath)
            channel.send(Ready(not is_any_in_use() and can_fork(self._files), suite))
            request = channel.receive()
            if channel.folder and channel.folder != own_folder:
                self._serve_as_fork(session, host, request, channel.folder)
            self._serve(session, host, request)
        # The parent waits for the exit, most of which would go on collecting torch's objects.
        gc.freeze()
        return True

    def _describe(self, session: pytest.Session) -> Suite:
        settings = read_settings(session.config)
        return Suite(
            str(session.config.rootpath.resolve()),
            [stable_id(item) for item in session.items if is_perf_test(item)],
            self._errors,
            settings.defaults,
            settings.runs,
            settings.work_only,
            settings.replica_timeout_s,
        )

    def _serve_as_fork(
        self, session: pytest.Session, host: UnderParent, request: Request | None, folder: Path
    ) -> NoReturn:
        """Its fixtures are its own. The session's hooks are left to the process that collected."""
        temp_paths: Any = getattr(session.config, "_tmp_path_factory", None)
        if temp_paths is not None:
            temp_paths._given_basetemp, temp_paths._basetemp = folder / "tmp", None
        try:
            self._serve(session, host, request)
        finally:
            try:
                session._setupstate.teardown_exact(None)
            finally:
                end_fork(0)

    def _serve(self, session: pytest.Session, host: UnderParent, request: Request | None) -> None:
        from pytest_opprof.replicas.replica_measurer import ReplicaMeasurer

        items = {stable_id(item): item for item in (*self._collected, *session.items)}
        with closing(host):
            while isinstance(request, Run):
                began_ns = Clock.wall_ns()
                host.prepare_for(request)
                self._measurer = ReplicaMeasurer(request, host, self._wait)
                done = self._run(request.test, items.get(request.test))
                self._measurer = None
                host.tidy_up()
                done.missed, done.pid = self._placeholders.missed, os.getpid()
                done.holds_device = host.holds_device
                if redirect := self._redirect:
                    done.leak, done.stale_build = redirect.leak(), redirect.stale_build()
                done.took_s = (Clock.wall_ns() - began_ns) / 1e9
                self._channel.send(done)
                request = self._channel.receive()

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
        self._channel.send(waiting)
        return self._channel.receive()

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
