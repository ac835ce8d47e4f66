"""Time and memory of `opprof summary`, as whole processes. Run nothing else meanwhile.

python benchmarks/large_traces.py TRACE [--hta-python PATH] [--times 10 100] [--million]

With the python of an environment that has HolisticTraceAnalysis, runs its temporal breakdown on
the same file, in turns, and checks that it opens our export of the trace too.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False).to_json())
"""
EXPORT = """
import sys, pathlib
from pytest_opprof.report.export import export_trace
from pytest_opprof.traces.readers import read_trace
export_trace(pathlib.Path(sys.argv[2]), "exported", read_trace(pathlib.Path(sys.argv[1])))
"""
MILLION = """
import torch

def test_step(opprof):
    x = torch.ones(2)

    def step():
        for _ in range(1_000_000):
            x.neg_()

    opprof(step)
"""
OPPROF = [sys.executable, "-m", "pytest_opprof.cli"]


def run(*command: str | Path, cwd: Path | None = None) -> tuple[float, float, bytes]:
    """Seconds, peak MiB and output."""
    with tempfile.TemporaryFile() as output:
        began_s = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, cwd=cwd)
        _, status, usage = os.wait4(child.pid, 0)
        wall_s, child.returncode = time.perf_counter() - began_s, status
        if status:
            raise SystemExit(f"failed: {command}")
        output.seek(0)
        return wall_s, usage.ru_maxrss / 1024, output.read()


def show(label: str, runs: list[tuple[float, float, bytes]], more: str = "") -> None:
    wall_s, peak_mib = (median(one[index] for one in runs) for index in (0, 1))
    print(f"{label:44} {wall_s:7.2f} s {peak_mib:6.0f} MiB  {more}", flush=True)


def lengthen(source: Path, target: Path, times: int) -> None:
    """The same steps over again, each time with later stamps and correlations of their own."""
    with gzip.open(source) if source.suffix == ".gz" else source.open("rb") as file:
        rows = json.load(file)["traceEvents"]
    stamps = [row["ts"] for row in rows if row["ph"] == "X"]
    period_us = 2 * (max(stamps) - min(stamps))
    with target.open("w") as file:
        for lap in range(times):
            file.write(",\n" if lap else '{"schemaVersion": 1, "traceEvents": [\n')
            file.write(",\n".join(map(json.dumps, rows)))
            for row in rows:
                row["ts"] = round(row.get("ts", 0) + period_us, 3)
                if "correlation" in row.get("args", ()):
                    row["args"]["correlation"] += 10**9
        file.write("\n]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--hta-python")
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--million", action="store_true", help="also a step of a million events")
    parser.add_argument("--lengthen-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.lengthen_into:  # in a child, since children inherit this process's peak memory
        return lengthen(args.trace, args.lengthen_into, *args.times)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(args.trace, folder)
        ours, theirs = [], []
        for _ in range(5):
            ours.append(run(*OPPROF, "summary", args.trace, "--json"))
            theirs += [run(args.hta_python, "-c", HTA, folder)] if args.hta_python else []
        show("opprof summary", ours)
        if theirs:
            show("HolisticTraceAnalysis temporal breakdown", theirs)
            run(sys.executable, "-c", EXPORT, args.trace, folder)
            exported = run(args.hta_python, "-c", HTA, folder / "exported")
            for label, one in (("original", theirs[0]), ("exported", exported)):
                compute_us = json.loads(one[2].splitlines()[-1])["compute_time(us)"]["0"]
                print(f"  its compute time in the {label} trace: {compute_us} us")
        for times in args.times:
            path = folder / "long.json"
            run(sys.executable, __file__, args.trace, f"--lengthen-into={path}", f"--times={times}")
            runs = [run(*OPPROF, "summary", path, "--json") for _ in range(3 if times < 20 else 1)]
            kernels = json.loads(runs[0][2])["kernel_count"]
            label = f"{times} x, {path.stat().st_size / 1e6:.0f} MB unpacked"
            show(f"{label}: summary", runs, f"{kernels} kernels")
        if args.times:
            page = folder / "report.html"
            once = run(*OPPROF, "report", path, "--html", page)
            show(f"{label}: report", [once], f"{page.stat().st_size / 1e6:.1f} MB")
        if args.million:
            (folder / "test_million.py").write_text(MILLION)
            once = run(sys.executable, "-m", "pytest", "--opprof", cwd=folder)
            size_mb = (folder / "reports/opprof.html").stat().st_size / 1e6
            show("pytest --opprof, a million events a step", [once], f"{size_mb:.1f} MB")


if __name__ == "__main__":
    main()
