"""Registers the plugins that this process needs: a worker's, a controller's, or both."""

from __future__ import annotations

import pytest

from pytest_opprof.runner.config.settings import Settings, show_path
from pytest_opprof.runner.controller.baseline_server import BaselineClient, BaselineServer
from pytest_opprof.runner.controller.plugin import Controller
from pytest_opprof.runner.controller.prune import CollectedTests, Pruner
from pytest_opprof.runner.ranks.launch import find_launch, refuse_further_processes
from pytest_opprof.runner.ranks.worker import RankWorkerPlugin
from pytest_opprof.runner.reference.against import check_other_side
from pytest_opprof.runner.reference.baseline_code import CodeFinder
from pytest_opprof.runner.startup import leave_results_alone
from pytest_opprof.runner.worker.plugin import WorkerPlugin
from pytest_opprof.store.folder import WORK_ONLY_FOLDER, Store
from pytest_opprof.store.machine import describe_environment, machine_key


def register_plugins(config: pytest.Config, settings: Settings) -> None:
    if (launch := find_launch()) and settings.enabled:
        refuse_further_processes(config, settings)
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
            register(RankWorkerPlugin(config, settings, server, launch), "opprof-worker")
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
            register(RankWorkerPlugin(config, settings, server, launch), "opprof-worker")
        else:
            register(WorkerPlugin(config, settings, server), "opprof-worker")
    if settings.prune:
        host = WORK_ONLY_FOLDER if settings.work_only else machine_key(describe_environment("", ""))
        own = settings.machine or host
        pruner = Pruner(config, store, collection, lambda: {own, *used_machines}, used_devices)
        register(pruner, "opprof-pruner")
