"""How tests get baselines. An xdist worker asks the controller, whose disk it may not share."""

from __future__ import annotations

from typing import Any, Protocol

import msgspec
import pytest

from pytest_opprof.baselines.folder import Store, Stored
from pytest_opprof.model.record import Slot
from pytest_opprof.oldcode.baseline_code import BaselineCode, CodeFinder
from pytest_opprof.oldcode.project import Project
from pytest_opprof.run.startup import tell_worker

_CHANNEL_KEY = "opprof_baselines"


class Baselines(Protocol):
    def load(self, test: str) -> dict[str, Stored]:
        """The test's baselines, by machine."""

    def code(self, machine: str, test: str, slot: Slot) -> BaselineCode: ...

    def base(self, baseline_commit: str | None) -> BaselineCode | None: ...

    def project(self) -> Project | None: ...


class BaselineServer:
    def __init__(self, store: Store, finder: CodeFinder) -> None:
        self._store = store
        self._finder = finder

    def load(self, test: str) -> dict[str, Stored]:
        return self._store.load(test)

    def code(self, machine: str, test: str, slot: Slot) -> BaselineCode:
        return self._finder.find(self._store.path(machine, test), slot)

    def base(self, baseline_commit: str | None) -> BaselineCode | None:
        return self._finder.find_base(baseline_commit)

    def project(self) -> Project | None:
        return self._finder.project

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        remote = not node.gateway.spec.popen or node.gateway.spec.chdir
        named = node.config.args_source == pytest.Config.ArgsSource.ARGS
        if remote and node.nodemanager.roots and not named:
            # The worker's rootdir would be the folder above, and no id would find its baseline.
            raise pytest.UsageError('with --rsyncdir, give the tests\' full path, as in "$PWD"')
        tell_worker(node)
        channel = node.gateway.newchannel()
        channel.setcallback(lambda question: channel.send(self._answer(*question)))
        node.workerinput[_CHANNEL_KEY] = channel

    def _answer(self, method: str, *args: Any) -> bytes:
        if method == "code":
            args = (*args[:-1], msgspec.msgpack.decode(args[-1], type=Slot))
        return msgspec.msgpack.encode(getattr(self, method)(*args))


class BaselineClient:
    def __init__(self, workerinput: dict[str, Any]) -> None:
        self._channel = workerinput[_CHANNEL_KEY]

    def load(self, test: str) -> dict[str, Stored]:
        return msgspec.msgpack.decode(self._ask("load", test), type=dict[str, Stored])

    def code(self, machine: str, test: str, slot: Slot) -> BaselineCode:
        answer = self._ask("code", machine, test, msgspec.msgpack.encode(slot))
        return msgspec.msgpack.decode(answer, type=BaselineCode)

    def base(self, baseline_commit: str | None) -> BaselineCode | None:
        answer = self._ask("base", baseline_commit)
        code: BaselineCode | None = msgspec.msgpack.decode(answer, type=BaselineCode | None)
        return code

    def project(self) -> Project | None:
        project: Project | None = msgspec.msgpack.decode(self._ask("project"), type=Project | None)
        return project

    def _ask(self, *question: str | bytes | None) -> bytes:
        self._channel.send(question)
        return bytes(self._channel.receive())
