"""How many samples a verdict may take, and how often it may be wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.model.timing import Pair
from pytest_opprof.model.units import plural

BASELINE_PROCESSES = 3  # the fewest that have a median and a spread
_PROCESSES = 4  # the first raises the suspicion, and three must agree with it
# Pairs are taken until the answer is clear, or until there are this many and the seconds are spent.
_FEWEST_PAIRS_TO_GIVE_UP = 6
_MOST_PAIRS = 40  # which narrow the interval to a sixth of one pair's
# With these, tests at a tolerance of 1%, which often need them all, average under 10 s.
_SECONDS = 7.0
_SECONDS_FOR_A_SUSPECT = 12.0
FEWEST_TO_CONFIRM = 2  # one process can be slow by an accident of its memory layout
_RUN_ERROR_RATE = 0.10  # of calling no change a change; the tolerance makes real alarms far rarer
_FEWEST_TESTS = 20  # so that a test run on its own is held to 0.5% too
#: A shared core runs up to twice as slow for seconds. Past this, a change needs no confirmation.
FAR_PAST_NOISE = math.log(2.5)


def most_samples(evidence: Evidence, rules: Rules) -> int:
    """Of the kind that decides: pairs once there are any, and else processes."""
    if evidence.same_file or any(failure.no_second_process for failure in evidence.failures):
        return 1
    if evidence.pairs:
        return rules.runs or _MOST_PAIRS
    return most_processes(rules.runs, update=rules.update)


def most_processes(runs: int | None, *, update: bool) -> int:
    return runs or (BASELINE_PROCESSES if update else _PROCESSES)


def is_last_look(evidence: Evidence, rules: Rules, *, suspect: bool = True) -> bool:
    """A number of runs that the user gives replaces the budget of seconds."""
    taken = len(evidence.pairs or evidence.record.samples)
    spent_s = sum(pair.took_s for pair in evidence.pairs)
    out_of_time = spent_s >= (_SECONDS_FOR_A_SUSPECT if suspect else _SECONDS)
    gives_up = out_of_time and taken >= _FEWEST_PAIRS_TO_GIVE_UP and rules.runs is None
    return gives_up or taken >= most_samples(evidence, rules)


def are_enough_to_confirm(pairs: Sequence[Pair]) -> bool:
    """Of both roots. Two can share an accident of layout, so a third is taken if time allows."""
    are_slow = sum(pair.took_s for pair in pairs) >= _SECONDS
    return len({pair.root for pair in pairs}) > 1 and (len(pairs) > FEWEST_TO_CONFIRM or are_slow)


def tail(rules: Rules, samples: int, *, last: bool) -> float:
    """One look's share of the run's error rate.

    The tests share it evenly. A test spends half on its last look, and the rest on the earlier
    ones in shares of 1/2, 1/6, 1/12 and so on, which add up to 1.
    """
    look = max(1, samples - FEWEST_TO_CONFIRM)
    share = 1.0 if last else 1 / (look * (look + 1))
    return _RUN_ERROR_RATE / max(rules.tests, _FEWEST_TESTS) / 2 * share


def why_no_more(evidence: Evidence) -> str | None:
    """The failure that ended the sampling. Without the old side, this one can still go on alone."""
    failure = evidence.failure("this side", "old side" if evidence.pairs else "this side")
    return failure.reason if failure else None


def confirmation(samples: int, noun: str = "process", nouns: str = "processes") -> str:
    return "unconfirmed" if samples < 2 else f"confirmed in {plural(samples - 1, noun, nouns)}"


def confirmation_of(evidence: Evidence, samples: int) -> str:
    """For samples that were taken alone."""
    if evidence.record.conditions.ranks > 1 and samples > 1:
        return f"confirmed in {plural(samples - 1, 'repeat')} within the job, not in new processes"
    return confirmation(samples)


def samples_are(evidence: Evidence) -> str:
    return "timings" if evidence.record.conditions.ranks > 1 else "processes"
