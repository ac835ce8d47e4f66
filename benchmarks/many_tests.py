"""How a run's time and its controller's memory grow with the number of measured tests.

python benchmarks/many_tests.py [COUNT ...]

With one xdist worker, so that the controller is a process of its own. Each count is recorded, then
compared. Both use one process per test: further ones cost the same for every test.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITE = """
import pytest, torch

@pytest.mark.perf(max_steps=24, tolerance=10)
@pytest.mark.parametrize("number", range({count}))
def test_step(opprof, number):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    with torch.no_grad():
        opprof(model, torch.ones(16, 64))
"""
CONFTEST = """
import pathlib, resource

def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        pathlib.Path("peak_kib").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
"""


def main() -> None:
    print("tests  run               time  controller  report")
    for count in map(int, sys.argv[1:] or (100, 1000)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "test_many.py").write_text(SUITE.format(count=count))
            (folder / "conftest.py").write_text(CONFTEST)
            for flag in ("--opprof-update", "--opprof"):
                command = [sys.executable, "-m", "pytest", "-n1", flag, "--opprof-runs=1"]
                began_s = time.perf_counter()
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                wall_s = time.perf_counter() - began_s
                peak_mib = int((folder / "peak_kib").read_text()) / 1024
                size_mb = (folder / "reports/opprof.html").stat().st_size / 1e6
                print(f"{count:5}  {flag:15} {wall_s:4.0f} s {peak_mib:7.0f} MiB {size_mb:4.1f} MB")


if __name__ == "__main__":
    main()
