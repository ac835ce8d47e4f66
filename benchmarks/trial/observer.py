"""The conftest.py of each project that the trial builds. It logs what --opprof-json leaves out."""

import os

import msgspec

from pytest_opprof.judge.limits import processes_for
from pytest_opprof.judge.stopping import Need
from pytest_opprof.run import sampling


def _log(variable, line):
    with open(os.environ[variable], "ab") as file:
        file.write(line + b"\n")


def pytest_configure():
    _log("TRIAL_PROCESSES", b"+1")


def pytest_unconfigure():
    _log("TRIAL_PROCESSES", b"-1")


def _every_sample(evidence, rules):
    """Takes all that any rule could ask for, so that rules can be tried on it afterwards."""
    pairs, alone = len(evidence.pairs), len(evidence.record.samples)
    if evidence.can_pair and pairs < 6:
        return Need(True, processes_for(pairs + 1), 1)
    if not evidence.old_side and not evidence.failures and alone < 4:
        return Need(False, alone, 3)
    _log("TRIAL_RECORDING", msgspec.json.encode(evidence))
    return None


if "TRIAL_RECORDING" in os.environ:
    sampling.next_sample = _every_sample
