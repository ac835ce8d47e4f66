"""Runs pytest on the doctor's steps, in a folder of their own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pytest_opprof.baselines.format import decode
from pytest_opprof.model.work import Row

_LIMIT_S = 600  # for one run; a driver that hangs must not hang the doctor
_FIND_DEVICE = """
import pathlib, torch

def test_find():
    types = ("npu", "cuda", "xpu", "hpu", "mtia", "mps")
    present = [one for one in types if getattr(getattr(torch, one, None), "is_available", bool)()]
    pathlib.Path("device").write_text([*present, "cpu"][0])
"""


@dataclass(frozen=True)
class Run:
    results: dict[str, dict[str, Any]]  # by test, and then the measurement's name
    errors: dict[str, str]  # of the tests that failed, and "" for the run itself

    def why_missing(self, test: str) -> str:
        return self.errors.get(test) or self.errors.get("", "the test gave no result")


class Project:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder
        self._device = device
        folder.mkdir()
        (folder / "pytest.ini").write_text("[pytest]\n")

    def copy(self, steps: str, planted_repeats: int = 1) -> None:
        source = Path(__file__).with_name(steps).read_text()
        edited = source.replace("PLANTED_REPEATS = 1", f"PLANTED_REPEATS = {planted_repeats}")
        (self.folder / "test_steps.py").write_text(edited)

    def run(self, *flags: str) -> Run:
        results, junit = self.folder / "results.json", self.folder / "junit.xml"
        for path in (results, junit):
            path.unlink(missing_ok=True)
        command = [sys.executable, "-mpytest", "-q", "-p", "opprof", *flags]
        command += [f"--opprof-json={results}", f"--junitxml={junit}"]
        # The user's other plugins and options would reorder the tests, or slow them.
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        env["OPPROF_DOCTOR_DEVICE"] = self._device
        with (self.folder / "log").open("w+", errors="replace") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=self.folder, env=env, **streams)
            try:
                ending = f"pytest ended with status {process.wait(_LIMIT_S)}"
            except subprocess.TimeoutExpired:
                ending = f"pytest did not end within {_LIMIT_S} s"
            finally:
                process.kill()
                assert process.stdin is not None
                process.stdin.close()
            log.seek(0)
            lines = [line.strip() for line in log if "rror" in line]
        errors = {"": ending + "".join(f" ({line[:200]})" for line in lines[-1:])}
        for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
            for problem in (*case.iter("failure"), *case.iter("error")):
                errors[case.get("name", "")] = problem.get("message", "").partition("\n")[0]
        entries = json.loads(results.read_bytes())["results"] if results.exists() else []
        return Run({_name(entry): entry for entry in entries}, errors)

    def stored_operators(self, test: str) -> list[Row]:
        paths = self.folder.glob(f"baselines/*/*/{test}.json")
        return [row for path in paths for row in decode(path.read_bytes()).measurements[0].work.ops]

    def event_us(self) -> float | None:
        path = self.folder / "event_us.json"
        return float(path.read_text()) if path.exists() else None


def find_device(folder: Path) -> str:
    """The first accelerator that torch finds, or else the CPU."""
    project = Project(folder, "")
    (folder / "test_steps.py").write_text(_FIND_DEVICE)
    project.run()
    found = folder / "device"
    return found.read_text() if found.exists() else "cpu"


def _name(entry: dict[str, Any]) -> str:
    return " ".join(filter(None, (entry["test"].partition("::")[2], entry["name"])))
