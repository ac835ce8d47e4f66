"""Runs a project's ranks as torchrun would, but as forks, and without ending any of them."""

import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import torch.distributed as dist
from project import assert_figures_agree

GROUP = """
import torch.distributed as dist
RANK, PLANT = int(os.environ["RANK"]), os.environ.get("PLANT")

@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()
"""


class JobRun(NamedTuple):
    statuses: list[int]
    outputs: list[str]
    results: dict[str, dict]
    complete: bool

    @property
    def text(self):
        return re.sub(r"\n {6}(?=\S)", " ", self.outputs[0])  # each sentence on one line


def run_job(project, *args, size=2, by_torchrun=True, **settings):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    output = project.path / "results.json"
    output.unlink(missing_ok=True)
    shared = {
        **{name: str(value) for name, value in settings.items()},
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": str(project.path),
    }
    if not by_torchrun:  # then rank 0 holds the store, as under srun or mpirun
        del store, shared["TORCHELASTIC_RUN_ID"], shared["TORCHELASTIC_USE_AGENT_STORE"]
    command = [sys.executable, "-mpytest", "-p", "opprof", f"--opprof-json={output}", *args]
    logs = [project.path / f"stdout-{rank}" for rank in range(size)]
    ranks = []
    for rank, log in enumerate(logs):
        with log.open("w") as file, open(os.devnull) as nothing:
            env = {**os.environ, **shared, "RANK": str(rank)}
            streams = {"stdin": nothing, "stdout": file, "stderr": file}
            ranks.append(subprocess.Popen(command, cwd=project.path, env=env, **streams))
    try:
        statuses = [one.wait(timeout=200) for one in ranks]
    finally:
        for one in ranks:
            one.kill()
    outputs = [log.read_text() for log in logs]
    assert not any("INTERNALERROR" in one for one in outputs), outputs
    document = json.loads(output.read_bytes())
    for result in document["results"]:
        assert_figures_agree(result)
    results = {one["test"].partition("::")[2]: one for one in document["results"]}
    return JobRun(statuses, outputs, results, document["complete"])
