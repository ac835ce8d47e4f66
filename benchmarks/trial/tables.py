"""The trial's figures, as Markdown."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

_FAILING = ("regressed", "over_budget", "not_compared")
_NO_VERDICT = ("unmeasured", "new")


def share(verdicts: list[str], *wanted: str) -> str:
    if not verdicts:
        return "-"
    count = sum(verdict in wanted for verdict in verdicts)
    return f"{count / len(verdicts):.1%} ({count}/{len(verdicts)})"


def rates(by_slowdown: dict[float, list[str]]) -> list[str]:
    unchanged = by_slowdown.get(0, [])
    caught = (
        f"{level:+.0%}: {share(verdicts, 'regressed')}"
        for level, verdicts in sorted(by_slowdown.items())
        if level
    )
    return [
        # A test that was never compared could not have raised an alarm.
        share([verdict for verdict in unchanged if verdict not in _NO_VERDICT], *_FAILING),
        share(unchanged, "improved"),
        share(unchanged, "inconclusive", *_NO_VERDICT),
        "; ".join(caught) or "-",
    ]


def show(log: Path) -> None:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for run in map(json.loads, log.read_text().splitlines()):
        groups[run["gate"], run["condition"]].append(run)

    titles = "False alarms | Wrongly improved | No verdict | Caught | Wall time"
    print(f"| Gate | Condition | {titles} |\n|{'---|' * 7}")
    for (gate, condition), runs in sorted(groups.items()):
        verdicts: dict[float, list[str]] = defaultdict(list)
        for run in runs if gate != "update" else ():
            for name, result in run["results"].items():
                # A verdict that another gate gave says nothing of this one.
                decided = gate == "check" or result.get("compared_with", gate) == gate
                counted = decided or result["verdict"] in _FAILING
                verdicts[run["plan"][name]].append(result["verdict"] if counted else "unmeasured")
        unchanged = [run for run in runs if not any(run["plan"].values())]
        wall = f"{median(run['wall_s'] for run in unchanged):.1f} s" if unchanged else "-"
        print(f"| {gate} | {condition} | {' | '.join(rates(verdicts))} | {wall} |")
