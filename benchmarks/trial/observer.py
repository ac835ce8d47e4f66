"""The conftest.py of each project that the trial builds. It can record every sample."""

import os

import msgspec

from pytest_opprof.judge.stopping import Need, Take
from pytest_opprof.run import sampling

_PAIRS, _TURNS, _TURNS_S = 9, 96, 0.3


def _every_sample(evidence, rules):
    """Takes more than a rule would, so that rules can be tried on it afterwards."""
    pairs, alone = len(evidence.pairs), len(evidence.record.samples)
    if evidence.can_pair and pairs < _PAIRS:
        return Need(Take.PAIR, pairs + 1, root=(pairs - 1) % 2 if pairs else 0)
    if not evidence.old_side and not evidence.failures and alone < 4:
        return Need(Take.ALONE, alone, root=(alone - 1) % 2)
    with open(os.environ["TRIAL_RECORDING"], "ab") as file:
        file.write(msgspec.json.encode(evidence) + b"\n")
    return None


def _every_turn(ratios, spent_s):
    return len(ratios) >= _TURNS or (len(ratios) >= 6 and spent_s > _TURNS_S)


if "TRIAL_RECORDING" in os.environ:
    sampling.next_sample = _every_sample
    sampling.turn_rule = lambda evidence, rules: _every_turn
