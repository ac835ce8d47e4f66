"""How a run's time and memory grow with the number of measured tests, beside plain pytest's.

python benchmarks/many_tests.py [COUNT ...]

Each test has one process, since further ones cost the same for every test.
"""

from __future__ import annotations

import os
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


def main() -> None:
    print("tests  run               time  peak memory")
    for count in map(int, sys.argv[1:] or (300, 3000)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "test_many.py").write_text(SUITE.format(count=count))
            for flag in ("-q", "--opprof-update", "--opprof"):
                command = [sys.executable, "-m", "pytest", flag, "--opprof-runs=1"]
                began_s = time.perf_counter()
                process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise subprocess.CalledProcessError(status, command)
                wall_s, peak_mb = time.perf_counter() - began_s, usage.ru_maxrss * 1024 / 1e6
                print(f"{count:5}  {flag:15} {wall_s:4.0f} s {peak_mb:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
