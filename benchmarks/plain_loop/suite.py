"""Each step under the plugin, with a plain loop in another process just before and after."""

import json
import os
import subprocess
import sys

import pytest
from steps import STEPS

IS_FURTHER_PROCESS = sys.argv[0].endswith(os.path.join("replicas", "main.py"))


@pytest.fixture(scope="session")
def plain_loop():
    with subprocess.Popen(
        [sys.executable, "-c", "" if IS_FURTHER_PROCESS else "import loop"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def time_us(name):
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time_us
        process.terminate()  # a loader's forked worker may keep its input open


@pytest.fixture
def make_step(request, plain_loop):
    if IS_FURTHER_PROCESS:
        yield request.param
        return
    before_us = plain_loop(request.param.__name__)
    yield request.param
    with open("plain.jsonl", "a") as file:
        times_us = [before_us, plain_loop(request.param.__name__)]
        print(json.dumps([request.node.nodeid, times_us]), file=file)


@pytest.mark.parametrize("make_step", STEPS, ids=lambda one: one.__name__, indirect=True)
@pytest.mark.parametrize("turn", range(int(os.environ["ROUNDS"])))
def test_step(opprof, turn, make_step):
    opprof(make_step())
