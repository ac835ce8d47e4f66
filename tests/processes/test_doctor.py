"""The doctor, with the fake clock, against the stand-in for CUDA."""

import json
import os

import pytest
from project import SUPPORT

from pytest_opprof import cli


@pytest.fixture
def doctor(project, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_PLUGINS", "fake_gpu")
    monkeypatch.setenv("FAKE_TENSORS", "1")
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    return lambda *args: (cli.main(["doctor", *args]), capsys.readouterr().out)


@pytest.mark.slow
def test_a_sound_device_passes_every_check(doctor):
    status, output = doctor("--json")
    found = json.loads(output)
    assert [check for check in found["checks"] if not check["ok"]] == []
    assert (status, found["device"], len(found["checks"])) == (0, "cuda", 19)
    assert found["checks"][-1]["detail"].startswith("expect to catch +5% in a paired run")


@pytest.mark.slow
def test_lost_kernels_fail_with_the_cure(doctor, monkeypatch):
    monkeypatch.setenv("FAULT", "loses kernels")
    status, output = doctor("--device=cuda")
    (line,) = [line for line in output.splitlines() if "30 profiles" in line]
    assert (status, line.split()[0]) == (1, "FAILED")
    assert "lost the kernels" in line
    assert "Close other profilers" in line
