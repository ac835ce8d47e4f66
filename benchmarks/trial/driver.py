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

Plan = Mapping[str, float]  # each test's slowdown


def write_project(folder: Path, plan: Plan, comment: str = "") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "workloads.py", folder)
    shutil.copy(HERE / "suite.py", folder / "test_suite.py")
    shutil.copy(HERE / "observer.py", folder / "conftest.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / ".gitignore").write_text("__pycache__\nreports\nout\n")
    (folder / "plan.py").write_text(f"# {comment}\nSLOWDOWNS = {dict(plan)!r}\n")
    return folder


def commit(folder: Path) -> None:
    identity = ("-c", "user.name=trial", "-c", "user.email=trial@example.invalid")
    for args in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "Record baselines")):
        subprocess.run(["git", *args], cwd=folder, check=True)


def _workload(test: str) -> str:
    return test.partition("[")[2].removesuffix("]")


def run_opprof(folder: Path, plan: Plan, *args: str, **env: str) -> dict[str, Any]:
    """Each workload's result, and the run's wall time."""
    out = folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    plugins = ("-p", "opprof", "-p", "xdist", "test_suite.py::test_opprof")
    command = [sys.executable, "-m", "pytest", "-q", *plugins, "--opprof-json=out/results.json"]
    began_s = time.perf_counter()
    done = subprocess.run([*command, *args], cwd=folder, env=os.environ | env, capture_output=True)
    wall_s = time.perf_counter() - began_s
    results = []
    if done.returncode in (0, 1):
        results = json.loads((out / "results.json").read_text())["results"]
    # A test that ends without a verdict is a fault, and must not slip out of the counts.
    if len(results) != len(plan):
        raise RuntimeError((done.stdout + done.stderr).decode())
    by_name = {_workload(result["test"]): result for result in results}
    return {"results": by_name, "wall_s": wall_s}


def run_benchmark(folder: Path) -> tuple[dict[str, float], float]:
    """Each workload's median under pytest-benchmark's defaults, and the run's wall time."""
    # Saved without the raw rounds, as users do; --benchmark-json would spend seconds on them.
    storage = folder / "out" / "saved"
    shutil.rmtree(storage, ignore_errors=True)
    began_s = time.perf_counter()
    subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-q", "-p", "benchmark", "--noconftest"),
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
