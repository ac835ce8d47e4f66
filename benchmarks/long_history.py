"""How long `opprof history` takes for 200 tests over 300 commits, and which shifts it marks.

    python benchmarks/long_history.py FOLDER    # leaves baselines.html and results.html there

Every commit rewrites every baseline, which is the worst case. The times are simulated: 3% of
noise, a night in 30 that is up to twice as slow, and a lasting +15% in every fourth test.
"""

import json
import math
import random
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pytest_opprof.baselines.format import decode, encode
from pytest_opprof.history.over_time import find_shifts, from_results
from pytest_opprof.model.timing import Timing
from pytest_opprof.model.work import Count

TESTS, COMMITS = 200, 300
EXAMPLE = "baselines/work-only/examples/test_training.py/test_training_step.json"
BEGAN = datetime(2025, 1, 1, tzinfo=UTC)
chance = random.Random(0)
SHIFTS = {test: chance.randrange(5, COMMITS - 5) for test in range(0, TESTS, 4)}


def figures(test, commit):
    shifted = commit >= SHIFTS.get(test, COMMITS)
    time_us = 100 * (1 + test) * (1.15 if shifted else 1) * chance.lognormvariate(0, 0.03)
    more_work = 1.5 if shifted and test % 8 == 0 else 1
    return time_us, int(2e7 * (1 + test) * more_work), int(3e5 * (1 + test) * more_work)


def name(test):
    return f"tests/test_models.py::test_step[{test:03}]"


def make_repository(folder):
    (record,) = decode((Path(__file__).parents[1] / EXAMPLE).read_bytes()).measurements
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    importer = subprocess.Popen(
        ["git", "fast-import", "--quiet"], cwd=folder, stdin=subprocess.PIPE
    )
    record.samples = [Timing([0.125] * 11, [0.0] * 11, [0.0] * 11)] * 3
    record.work.counts |= {"flops": Count(*[-1] * 3), "peak_bytes": Count(*[-2] * 3)}
    template = encode("TEST", [record]).decode()
    for commit in range(COMMITS):
        seconds = int((BEGAN + timedelta(days=commit)).timestamp())
        text = f"commit refs/heads/main\ncommitter trial <trial@example.invalid> {seconds} +0000\n"
        text += f"data <<END\nAccept the baselines of day {commit}\nEND\n"
        for test in range(TESTS):
            time_us, flops, peak_bytes = figures(test, commit)
            file = template.replace("TEST", name(test)).replace("0.125", f"{time_us:.1f}")
            file = file.replace("[-1, -1, -1]", str([flops] * 3))
            file = file.replace("[-2, -2, -2]", str([peak_bytes] * 3))
            text += f"M 644 inline baselines/linux/tests/{test}.json\ndata <<END\n{file}END\n"
        importer.stdin.write(text.encode())
    importer.communicate()


def make_results(folder):
    folder.mkdir(parents=True)
    for commit in range(COMMITS):
        results = []
        for test in range(TESTS):
            time_us, flops, peak_bytes = figures(test, commit)
            time_us *= chance.uniform(1.2, 2) if chance.random() < 1 / 30 else 1
            entry = {"test": name(test), "device": "cpu", "machine": "linux", "time_us": time_us}
            entry |= {"flops": flops, "peak_bytes": peak_bytes, "verdict": "unchanged"}
            results.append(entry | {"change": 0, "change_interval": [-0.05, 0.05]})
        date = f"{BEGAN + timedelta(days=commit):%Y-%m-%dT%H:%M:%SZ}"
        origin = {"commit": chance.randbytes(20).hex(), "branch": "main", "date": date}
        document = {"format": 1, **origin, "commit_date": date, "results": results}
        (folder / f"{commit}.json").write_text(json.dumps(document))


def build(cwd, *args):
    began_s = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "pytest_opprof.cli", "history", *args], cwd=cwd, check=True
    )
    print(f"  in {time.monotonic() - began_s:.1f} s", flush=True)


def main(folder):
    if not (folder / "results").exists():
        make_repository(folder / "repository")
        make_results(folder / "results")
    build(folder / "repository", f"--html={folder / 'baselines.html'}")
    build(folder, "results", f"--html={folder / 'results.html'}")
    points = from_results([folder / "results"]).points
    marks = [
        abs(shift.first_after - SHIFTS.get(int(line.test[-4:-1]), math.inf)) <= 2
        for (line, metric), series in points.items()
        for shift in (find_shifts(series) if metric == "time_us" else ())
    ]
    print(f"{sum(marks)} of {len(SHIFTS)} marked within two runs; {marks.count(False)} other marks")


main(Path(sys.argv[1]).resolve())
