"""The trial's figures, as Markdown."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from parts import LEVELS

_NOT_COMPARED = ("unmeasured", "new")


def share(verdicts: list[str], *wanted: str) -> str:
    if not verdicts:
        return "-"
    count = sum(verdict in wanted for verdict in verdicts)
    return f"{count / len(verdicts):.1%} ({count}/{len(verdicts)})"


def false_alarms(verdicts: list[str]) -> str:
    # A test that was never compared could not have raised an alarm.
    return share([verdict for verdict in verdicts if verdict not in _NOT_COMPARED], "regressed")


def no_verdict(verdicts: list[str]) -> str:
    return share(verdicts, "inconclusive", *_NOT_COMPARED)


def show(log: Path, names: list[str]) -> None:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for run in map(json.loads, log.read_text().splitlines()):
        if run["gate"] != "update":
            groups[run["gate"], run["condition"]].append(run)

    def verdicts(runs: list[dict[str, Any]], level: float) -> list[str]:
        return [
            result["verdict"]
            for run in runs
            for name, result in run["results"].items()
            if run["plan"][name] == level and name.partition("-")[0] in names
        ]

    print("| Gate | Condition | False alarms | Red runs | No verdict | Wall time |")
    print("|---|---|---|---|---|---|")
    for (gate, condition), runs in sorted(groups.items()):
        unchanged = [run for run in runs if not any(run["plan"].values())]
        red = ["regressed" if "regressed" in verdicts([run], 0) else "" for run in unchanged]
        seen = verdicts(unchanged, 0)
        cells = (
            false_alarms(seen),
            share(red if seen else [], "regressed"),
            no_verdict(seen),
            f"{median(run['wall_s'] for run in unchanged):.0f} s" if unchanged else "-",
        )
        print(f"| {gate} | {condition} | {' | '.join(cells)} |")

    print("\n| Gate | Condition | " + " | ".join(f"Caught {level:+.0%}" for level in LEVELS) + " |")
    print("|---|---|" + "---|" * len(LEVELS))
    for (gate, condition), runs in sorted(groups.items()):
        cells = tuple(share(verdicts(runs, level), "regressed") for level in LEVELS)
        if set(cells) != {"-"}:
            print(f"| {gate} | {condition} | {' | '.join(cells)} |")
