"""Peak memory and time for one test whose step calls very many operators.

python benchmarks/large_steps.py [OPERATORS ...]
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITE = """
import torch

def test_step(opprof):
    x = torch.ones(4)

    def step():
        for _ in range({operators}):
            {operator}

    opprof(step)
"""
# The second has four inner operators, which make its number a tensor.
OPERATORS = ("x + x", "x + 1")


def main() -> None:
    print("operator  calls      time  peak memory  verdict")
    for count in map(int, sys.argv[1:] or (20_000, 200_000, 2_000_000)):
        for operator in OPERATORS:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                (folder / "test_it.py").write_text(SUITE.format(operators=count, operator=operator))
                command = [sys.executable, "-m", "pytest", "--opprof", "--opprof-json=out.json"]
                began_s = time.perf_counter()
                process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
                peak_gb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9
                wall_s = time.perf_counter() - began_s
                (result,) = json.loads((folder / "out.json").read_text())["results"]
                figures = f"{count:8} {wall_s:5.0f} s {peak_gb:8.1f} GB"
                print(f"{operator:8} {figures}  {result['verdict']}", flush=True)


if __name__ == "__main__":
    main()
