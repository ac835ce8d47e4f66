"""The plugin that `opprof bisect` adds with -p, so that pytest runs in an unpacked commit.

The project is installed from the work tree, which is neither side of the comparison. So every
process, on either side, leads its imports from there to the folder in which it was started.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Generator
from importlib.machinery import all_suffixes
from pathlib import Path

import msgspec
import pytest

from pytest_opprof.fixture import MEASURERS
from pytest_opprof.history.bisect.order import FINDINGS, ORDER_VARIABLE, REFUSAL, Order
from pytest_opprof.oldcode.checkout import PlaceholderWatch, describe_miss, supply_checkout
from pytest_opprof.oldcode.imports import Redirect, Roots, redirect_children
from pytest_opprof.oldcode.installed import find_copies
from pytest_opprof.oldcode.project import changed_native_file, scan_project
from pytest_opprof.replicas.serving import HeldCollections
from pytest_opprof.run.outcome import ATTRIBUTE, Outcome, stable_id

_ROOTS = "roots.json"


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """The earliest hook: the project's own plugins and conftest files are not imported yet."""
    file = Path(os.environ[ORDER_VARIABLE])
    order = msgspec.json.decode(file.read_bytes(), type=Order)
    here = Path.cwd().resolve()
    folder = next(Path(one) for one in order.commits if here.is_relative_to(one))
    for one in order.commits:
        if not Path(one).with_name(_ROOTS).exists():  # only the first process finds it missing
            _prepare(order, Path(one))
    roots = msgspec.json.decode(folder.with_name(_ROOTS).read_bytes(), type=Roots)
    redirect = Redirect(roots)
    sys.meta_path.insert(0, redirect)
    # A package that the work tree no longer has is then found as well.
    sys.path[:] = map(roots.translate, sys.path)
    redirect_children(roots)
    pluginmanager.register(watch := PlaceholderWatch(folder, roots.supplied), "opprof-placeholders")
    unpacked = _Unpacked(order, file.parent, folder, redirect, watch)
    pluginmanager.register(unpacked, "opprof-unpacked")


def _prepare(order: Order, folder: Path) -> None:
    project = scan_project(root := Path(order.work_tree))
    # An unpacked commit looks just like an installed copy.
    elsewhere = (
        e for e in sys.path if not any(map(Path(e).resolve().is_relative_to, order.commits))
    )
    copies = find_copies(root, project.files, elsewhere)
    installed = {copy.path: copy.source for copy in copies}
    supplied = supply_checkout(root, folder, project.files, map(Path, order.shared), installed)
    importable = tuple(all_suffixes())
    roots = Roots(
        str(root),
        str(folder),
        installed={str(copy.path): copy.source for copy in copies},
        modules=frozenset(path for path in project.files if path.endswith(importable)),
        changed_native_file=changed_native_file(
            project.at(order.commits[str(folder)]), project.files
        ),
        supplied=supplied,
    )
    folder.with_name(_ROOTS).write_bytes(msgspec.json.encode(roots))


class _Unpacked:
    def __init__(
        self,
        order: Order,
        scratch: Path,
        folder: Path,
        redirect: Redirect,
        placeholders: PlaceholderWatch,
    ) -> None:
        self._placeholders = placeholders
        self._order = order
        self._scratch = scratch
        self._folder = folder
        self._redirect = redirect
        self._rootdir: str | None = None  # known only to the process that gathers results
        self._collections = HeldCollections()

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if MEASURERS in config.stash:
            return  # a replica
        if not hasattr(config, "workerinput"):
            self._rootdir = os.path.relpath(config.rootpath.resolve(), self._folder)
        if self._order.tests:  # other files need not exist, or import, at this commit
            files = {test.partition("::")[0] for test in self._order.tests}
            config.args[:] = [str(config.rootpath / file) for file in sorted(files)]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if wanted := set(self._order.tests):
            items[:] = [item for item in items if stable_id(item) in wanted]

    def pytest_collection_finish(self) -> None:
        self._collections.resume()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if leak := self._redirect.leak():
            self._refuse(f"it imported {leak} from the work tree, and not from the commit")
        elif stale := self._redirect.stale_build():
            self._refuse(f"it loaded {stale}, which was built from other native source")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if missed := self._placeholders.missed:
                self._refuse(f"it {describe_miss(missed)}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if self._rootdir is not None and (data := getattr(report, ATTRIBUTE, None)):
            entries = msgspec.msgpack.decode(data, type=Outcome).entries
            with (self._scratch / FINDINGS).open("ab") as file:
                for entry in entries:
                    file.write(msgspec.json.encode((self._rootdir, entry.result)) + b"\n")
        return (yield)

    def pytest_unconfigure(self) -> None:
        gc.freeze()  # or a second of every run would go on collecting torch's objects

    def _refuse(self, reason: str) -> None:
        self._folder.with_name(REFUSAL).write_text(reason, encoding="utf-8")
