"""The trial on an accelerator: 50 unchanged tests and 10 at +5%, at a tolerance of 2%."""

from __future__ import annotations

import shutil
import time

from driver import HERE, Plan, commit, run_opprof, write_project
from parts import Trial
from tables import rates

NAMES = (
    *("matmul", "add", "softmax", "layer_norm", "transposed_copy"),
    *("sum", "sort", "attention", "convolution", "tiny"),
)
# On an H100 an unchanged test takes about 4 s, and a slowed one 15 s.
_UNCHANGED_RUNS, _COPIES, _SLOWED_COPIES = 5, 1, 1
_LIMIT_S = 480  # no run starts after this, so that the whole fits ten minutes


def run(trial: Trial, device: str) -> bool:
    """Whether all of it ran, with no false alarm and nine slowdowns in ten caught."""
    verdicts: dict[float, list[str]] = {0: [], 0.05: []}
    began_s = time.monotonic()

    def plan(slowdown: float, copies: int) -> Plan:
        return {f"{name}-{copy}": slowdown for copy in range(copies) for name in NAMES}

    def pytest(gate: str, plan: Plan, flag: str) -> None:
        write_project(trial.project, plan, comment=gate)
        source = (HERE / "device_suite.py").read_text()
        suite = source.replace('DEVICE = "cpu"', f"DEVICE = {device!r}")
        (trial.project / "test_suite.py").write_text(suite)
        trial.log(gate, device, plan, done := run_opprof(trial.project, plan, flag))
        for name, result in done["results"].items() if gate == "check" else ():
            verdicts[plan[name]].append(result["verdict"])
        print("false alarms, improved, no verdict, caught:", *rates(verdicts), sep="  ", flush=True)

    shutil.rmtree(trial.project, ignore_errors=True)
    pytest("update", plan(0, _COPIES), "--opprof-update")
    commit(trial.project)
    unchanged = [plan(0, _COPIES)] * _UNCHANGED_RUNS
    for one in (unchanged[0], plan(0.05, _SLOWED_COPIES), *unchanged[1:]):
        if time.monotonic() - began_s > _LIMIT_S:
            print("Out of time: the remaining runs are left out.")
            return False
        pytest("check", one, "--opprof")
    alarms = {"regressed", "not_compared"} & {*verdicts[0]}
    return not alarms and verdicts[0.05].count("regressed") >= 0.9 * len(verdicts[0.05])
