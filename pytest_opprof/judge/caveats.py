"""What a reader should know before trusting the figures."""

from __future__ import annotations

from statistics import fmean, median

from pytest_opprof.analysis.units import format_us
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.workgate import WORDS, show_count
from pytest_opprof.trace.timing import steps_us

_UNEVEN = 1.5  # mean over median


def find_caveats(evidence: Evidence, rules: Rules) -> list[str]:
    record = evidence.record
    notes = []
    if varying := [
        f"{WORDS[name]} {show_count(name, count)}"
        for name, count in record.work.counts.items()
        if count.low != count.high
    ]:
        notes.append(f"steps differ: {'; '.join(varying)}. If they should not, use setup=")
    if record.work.uncounted and "budget_flops" in rules.budgets:
        notes.append(f"FLOPs leave out {', '.join(record.work.uncounted)}")
    if not record.samples:
        if skipped := [n for n in rules.budgets if n.endswith("_us") or n == "at_least"]:
            notes.append(f"not checked without timing: {', '.join(skipped)}")
        return notes
    steps = [steps_us(sample, "wall_us") for sample in record.samples]
    mean_us, median_us = median(map(fmean, steps)), median(map(median, steps))
    if mean_us > _UNEVEN * median_us:
        notes.append(
            f"a few steps are far slower than the rest: mean {format_us(mean_us)}, median "
            f"{format_us(median_us)}. The verdict is about the median"
        )
    return notes
