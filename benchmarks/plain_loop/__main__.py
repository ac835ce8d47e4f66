"""Sets the plugin's time for a step beside a plain loop's. Run nothing else meanwhile.

python benchmarks/plain_loop [ROUNDS]
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

AGREEMENT = 0.15
MODES = {"Alone": "--opprof", "In a pair": "--opprof-against=."}


def measure(flag, rounds):
    """For each step, the plugin's time and the two plain loops around it, once for each round."""
    with tempfile.TemporaryDirectory() as name:
        folder, here = Path(name), Path(__file__).parent
        for file in ("steps.py", "loop.py", "suite.py"):
            shutil.copy(here / file, folder)
        (folder / "pytest.ini").write_text("[pytest]\n")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "opprof", "suite.py", flag]
        command += ["--opprof-json=out.json", "--opprof-runs=1", "-o", "opprof_explain=false"]
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ROUNDS": str(rounds)}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode > 1:
            sys.exit(done.stdout + done.stderr)
        plain_us = dict(map(json.loads, (folder / "plain.jsonl").read_text().splitlines()))
        readings = defaultdict(list)
        for result in json.loads((folder / "out.json").read_text())["results"]:
            step = re.search(r"\[\d+-(.*)\]", result["test"])[1]
            readings[step].append(
                (result["mean_us"] or result["time_us"], plain_us[result["test"]])
            )
        return readings


def main():
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    by_mode = [measure(flag, rounds) for flag in MODES.values()]
    print(f"| Step | Plain loop | Its range | {' | '.join(MODES)} | Agree |")
    print("|---|--:|--:|--:|--:|---|")
    for step in by_mode[0]:
        loops_us = [us for mode in by_mode for _, around_us in mode[step] for us in around_us]
        low, high = (pick(loops_us) / median(loops_us) - 1 for pick in (min, max))
        changes = [
            median(time_us / fmean(around_us) for time_us, around_us in mode[step]) - 1
            for mode in by_mode
        ]
        agree = all(min(low, -AGREEMENT) <= change <= max(high, AGREEMENT) for change in changes)
        cells = [step.replace("_", " "), f"{median(loops_us) / 1000:.3g} ms"]
        cells += [f"{low:+.0%} to {high:+.0%}", *(f"{change:+.0%}" for change in changes)]
        print(f"| {' | '.join(cells)} | {'yes' if agree else 'no'} |")


if __name__ == "__main__":
    main()
