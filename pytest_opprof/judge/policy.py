"""Which verdicts fail a test. A pass must mean that the comparison was made, or was not due."""

from __future__ import annotations

from typing import Literal

from pytest_opprof.judge.evidence import Check, Evidence, Rules
from pytest_opprof.judge.result import Verdict

Run = Literal["check", "strict check", "update"]

#: The runs in which each verdict fails. An update accepts whatever the code does now.
FAILS_IN: dict[Verdict, tuple[Run, ...]] = {
    "over_budget": ("check", "strict check", "update"),
    "regressed": ("check", "strict check"),
    "not_compared": ("check", "strict check"),  # it had something to be held to, and was not
    "unmeasured": ("strict check",),  # no figure, and nothing to hold one to
    "inconclusive": ("strict check",),  # noise, and nothing else
    "new": ("strict check",),
    "improved": (),
    "unchanged": (),
}
TIME_NOT_WANTED = 'To do without time, pass --opprof-work-only or tolerance={"time_us": None}'


def fails(check: Check, rules: Rules) -> bool:
    run: Run = "update" if rules.update else "strict check" if rules.strict else "check"
    return run in FAILS_IN[check.verdict] or (check.of_budget and check.verdict == "not_compared")


def without_a_figure(evidence: Evidence, rules: Rules, reason: str) -> Check:
    has_other_side = evidence.old_side == "ref" and not evidence.missing
    is_due = bool(
        evidence.baseline or evidence.has_other_baseline or has_other_side or rules.budgets
    )
    verdict: Verdict = "not_compared" if is_due and not evidence.excused else "unmeasured"
    return Check(verdict, None, reason, of_budget=bool(rules.budgets))
