"""How xdist workers get baselines: from the controller, since they may share no disk with it."""

from __future__ import annotations

from typing import Any

import msgspec
import pytest

from pytest_opprof.store.folder import Store, Stored

_CHANNEL_KEY = "opprof_baselines"


class BaselineServer:
    def __init__(self, store: Store) -> None:
        self._store = store

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        remote = not node.gateway.spec.popen or node.gateway.spec.chdir
        named = node.config.args_source == pytest.Config.ArgsSource.ARGS
        if remote and node.nodemanager.roots and not named:
            # The worker's rootdir would be the folder above, and no id would find its baseline.
            raise pytest.UsageError('with --rsyncdir, give the tests\' full path, as in "$PWD"')
        channel = node.gateway.newchannel()
        channel.setcallback(lambda test: channel.send(self._answer(test)))
        node.workerinput[_CHANNEL_KEY] = channel

    def _answer(self, test: str) -> bytes:
        return msgspec.msgpack.encode(self._store.load(test))


def load_from_controller(workerinput: dict[str, Any], test: str) -> dict[str, Stored]:
    channel = workerinput[_CHANNEL_KEY]
    channel.send(test)
    return msgspec.msgpack.decode(channel.receive(), type=dict[str, Stored])
