"""Registers the plugins that this process needs: a worker's, a controller's, or both."""

from __future__ import annotations

import pytest

from pytest_opprof.baselines.folder import WORK_ONLY_FOLDER, Store
from pytest_opprof.baselines.machine import describe_environment, machine_key
from pytest_opprof.oldcode.against import check_other_side
from pytest_opprof.oldcode.baseline_code import CodeFinder
from pytest_opprof.oldcode.cache import announcer
from pytest_opprof.options import Settings, show_path
from pytest_opprof.run.baseline_server import BaselineClient, BaselineServer
from pytest_opprof.run.controller import Controller
from pytest_opprof.run.launcher import Launch, find_launch, refuse_further_processes
from pytest_opprof.run.startup import leave_results_alone
from pytest_opprof.run.upkeep import CollectedTests, Pruner
from pytest_opprof.run.worker import WorkerPlugin


def register_plugins(config: pytest.Config, settings: Settings) -> None:
    if (launch := find_launch()) and settings.enabled:
        refuse_further_processes(config, settings)
    announcer(config)
    register = config.pluginmanager.register
    collection = CollectedTests()
    register(collection, "opprof-collection")
    if (workerinput := getattr(config, "workerinput", None)) is not None:
        leave_results_alone(config)
        if settings.enabled:
            register(WorkerPlugin(config, settings, BaselineClient(workerinput)), "opprof-worker")
        return

    store = Store(settings.baselines, show_path(config, settings.baselines))
    if launch and launch.rank:  # rank 0 writes every file
        leave_results_alone(config)
        if settings.enabled:
            server = BaselineServer(store, CodeFinder(config, settings))
            register(_rank_worker(config, settings, server, launch), "opprof-worker")
        return

    used_machines: set[str] = set()
    used_devices: set[str] = set()
    if settings.enabled:
        if settings.paired:
            check_other_side(config, settings)
        finder = CodeFinder(config, settings)
        controller = Controller(config, settings, store, finder, collection)
        used_machines, used_devices = controller.machines, controller.devices
        register(controller, "opprof-controller")
        server = BaselineServer(store, finder)
        register(server, "opprof-baselines")
        if launch:
            register(_rank_worker(config, settings, server, launch), "opprof-worker")
        else:
            register(WorkerPlugin(config, settings, server), "opprof-worker")
    if settings.prune:
        host = WORK_ONLY_FOLDER if settings.work_only else machine_key(describe_environment("", ""))
        own = settings.machine or host
        pruner = Pruner(config, store, collection, lambda: {own, *used_machines}, used_devices)
        register(pruner, "opprof-pruner")


def _rank_worker(
    config: pytest.Config, settings: Settings, server: BaselineServer, launch: Launch
) -> WorkerPlugin:
    from pytest_opprof.torchrun.rank_worker import RankWorkerPlugin

    return RankWorkerPlugin(config, settings, server, launch)
