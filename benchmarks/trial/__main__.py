"""Measures the gate's error rates through real pytest runs. Run nothing else meanwhile.

python benchmarks/trial run FOLDER       the trial; appends every verdict to FOLDER/runs.jsonl
python benchmarks/trial show FOLDER      its tables again
python benchmarks/trial record FOLDER    every sample that a rule could ask for
python benchmarks/trial replay FOLDER    today's rules on those samples
python benchmarks/trial --device=cuda    ten minutes on an accelerator
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import on_device
import parts
import replay
import tables
from workloads import HELD_OUT, TUNING

SETS = {"tuning": TUNING, "held-out": HELD_OUT}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = ["run", "show", "record", "replay"]
    parser.add_argument("command", choices=commands, nargs="?", default="run")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/trial"))
    parser.add_argument("--device", help="run the short trial for an accelerator, such as cuda")
    parser.add_argument(
        "--workloads", choices=SETS, help="default: tuning for `record`, else held-out"
    )
    parser.add_argument("--runs", type=int, default=5, help="of unchanged code, per condition")
    parser.add_argument("--copies", type=int, default=2, help="of each workload in one run")
    parser.add_argument("--parts", nargs="+", choices=parts.PARTS, default=list(parts.PARTS))
    parser.add_argument("--neighbours", type=int, default=0, help="busy processes beside `record`")
    args = parser.parse_args()
    workloads = SETS[args.workloads or ("tuning" if args.command == "record" else "held-out")]
    trial = parts.Trial(args.folder.resolve(), list(workloads), args.runs, args.copies)
    if args.command == "record":
        replay.record(trial, args.neighbours)
    elif args.command == "replay":
        replay.replay(trial.folder)
    elif args.command == "run" and args.device:
        sys.exit(not on_device.run(trial, args.device))
    else:
        for part in args.parts if args.command == "run" else ():
            parts.PARTS[part](trial)
        tables.show(trial.folder / "runs.jsonl")


if __name__ == "__main__":
    main()
