"""Runs real pytest processes on the workloads."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent

# Keeps each verdict's per-process step times, which --opprof-json leaves out.
_CONFTEST = """\
import json, msgspec, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    if data := getattr(report, "opprof_outcome", None):
        result = msgspec.msgpack.decode(data)["entries"][0]["result"]
        kept = {key: result[key] for key in ("samples_us", "baseline_samples_us")}
        with open("samples.jsonl", "a") as file:
            print(json.dumps({"test": result["test"], **kept}), file=file)
    return (yield)
"""


def write_project(folder: Path, slowdowns: Mapping[str, float]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "workloads.py", folder)
    shutil.copy(HERE / "suite.py", folder / "test_suite.py")
    (folder / "conftest.py").write_text(_CONFTEST)
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "plan.json").write_text(json.dumps(slowdowns))
    return folder


def _pytest(folder: Path, output: str, *args: str) -> tuple[Any, float]:
    (folder / output).unlink(missing_ok=True)
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    began_s = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *args], cwd=folder, env=env, capture_output=True
    )
    wall_s = time.perf_counter() - began_s
    if done.returncode not in (0, 1):
        raise RuntimeError((done.stdout + done.stderr).decode())
    data = json.loads((folder / output).read_text())
    # A test that ends without a verdict is a fault, and must not slip out of the counts.
    if len(data["results"]) != len(json.loads((folder / "plan.json").read_text())):
        raise RuntimeError((done.stdout + done.stderr).decode())
    return data, wall_s


def _workload(test: str) -> str:
    return test.partition("[")[2].removesuffix("]")


def run_opprof(folder: Path, *args: str) -> tuple[dict[str, Any], float]:
    """Each workload's result, with its samples, and the run's wall time."""
    samples = folder / "samples.jsonl"
    samples.unlink(missing_ok=True)
    plugins = ("-p", "opprof", "-p", "xdist", "test_suite.py::test_opprof")
    data, wall_s = _pytest(folder, "out.json", *plugins, "--opprof-json=out.json", *args)
    results = {_workload(result["test"]): result for result in data["results"]}
    for line in map(json.loads, samples.read_text().splitlines()):
        results[_workload(line["test"])] |= line
    return results, wall_s


def run_benchmark(folder: Path) -> tuple[dict[str, float], float]:
    """Each workload's median under pytest-benchmark's defaults, and the run's wall time."""
    # Saved without the raw rounds, as users do; --benchmark-json would spend seconds on them.
    storage = folder / "saved"
    shutil.rmtree(storage, ignore_errors=True)
    began_s = time.perf_counter()
    subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-q", "-p", "benchmark"),
            *("test_suite.py::test_benchmark", "--benchmark-save=run"),
            f"--benchmark-storage={storage}",
        ],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        check=True,
    )
    wall_s = time.perf_counter() - began_s
    (saved,) = storage.rglob("*.json")
    benchmarks = json.loads(saved.read_text())["benchmarks"]
    return {_workload(one["name"]): one["stats"]["median"] for one in benchmarks}, wall_s


@contextmanager
def neighbours(count: int) -> Iterator[None]:
    """Busy processes: every other one is compute-bound, the rest stream through memory."""
    loops = ("pass", "data[:] = data[::-1]")
    script = "import os\nparent, data = os.getppid(), bytearray(32 << 20)\n"
    script += "while os.getppid() == parent:\n    for _ in range({}): {}"
    processes = [
        subprocess.Popen([sys.executable, "-c", script.format((10**6, 1)[n % 2], loops[n % 2])])
        for n in range(count)
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
