"""The HTML report: one file that needs no network. It shows results and decides nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from pytest_opprof.causes.culprits import Culprit, pair_rows
from pytest_opprof.judge.compile_rule import describe_compile
from pytest_opprof.judge.result import WORST_FIRST, Result
from pytest_opprof.lanes.stragglers import Job
from pytest_opprof.model import units
from pytest_opprof.model.metrics import COUNTS, METRICS
from pytest_opprof.model.work import MEMORY_KINDS
from pytest_opprof.report import curves, plots, roofline
from pytest_opprof.report import job_tables as job_tables
from pytest_opprof.report.files import write_whole
from pytest_opprof.report.message import anchor, describe_place, largest_in_budget
from pytest_opprof.report.privacy import HomeHider
from pytest_opprof.report.terminal import (
    describe_reference,
    nothing_compared,
    warnings,
    worst_first,
)
from pytest_opprof.report.timeline import Shown, TimelinePacker
from pytest_opprof.report.timeline_links import Links
from pytest_opprof.traces.events import Trace

MAX_TABLE_ROWS = 50
_MOST_BUDGET_ROWS = 5  # the whole table is further down
_DASH = "\N{EN DASH}"


def write_report(
    path: Path,
    results: Sequence[Result],
    traces: Callable[[Result], Iterable[Shown | tuple[str, Trace]]],
    facts: Mapping[str, str],
    *,
    gated: bool = True,
    incomplete: str | None = None,
    failed_tests: Collection[str] = (),
    jobs: Callable[[Result], Mapping[str, Job]] = lambda result: {},
) -> None:
    """`traces` is asked once per result. Unless `gated`, no verdict was sought.

    `jobs` gives the ranks behind a result that was read from folders, by a word such as "old".
    `failed_tests` are those that pytest reports as failed, for whatever reason.
    """
    ordered = worst_first(results)
    verdicts = Counter(result.verdict for result in results)
    hider = HomeHider()
    packer = TimelinePacker(hider)
    template = template_environment(hider).get_template("report.html.j2")
    page = template.generate(
        results=ordered,
        verdicts={verdict: verdicts[verdict] for verdict in WORST_FIRST if verdicts[verdict]},
        facts=facts,
        gated=gated,
        incomplete=incomplete,
        failed_otherwise=sorted({*failed_tests} - {r.test for r in results if r.fails}),
        nothing_compared=nothing_compared(results),
        warnings=warnings(results),
        change_axis=plots.change_axis(ordered),
        timelines=lambda result: list(map(packer.pack, traces(result))),
        find_links=lambda result, packed: Links(result, [side.calls for side in packed], hider),
        jobs=jobs,
    )
    write_whole(path, (part.encode(errors="backslashreplace") for part in page))


def _most_changed_first(pairs: list[Culprit]) -> list[Culprit]:
    """Then the longest, which is the whole order where no time can be compared."""
    return sorted(
        pairs,
        key=lambda pair: (
            -abs(pair.delta("time_us")),
            not pair.work_changed,
            -pair.row.time_us,
        ),
    )


def _largest_in_budget(result: Result) -> list[Culprit]:
    return [Culprit(None, row) for row in largest_in_budget(result)[:_MOST_BUDGET_ROWS]]


@cache  # compiling the templates takes longer than writing a small report
def template_environment(hider: HomeHider) -> jinja2.Environment:
    folder = _template_folder()

    def shown(value: object) -> object:
        # Every value passes through here on its way to the page, so no field can be forgotten.
        is_text = isinstance(value, str) and not isinstance(value, Markup)
        return hider.text(str(value)) if is_text else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters.update(
        us=_or_dash(units.format_us),
        ns=lambda time_ns: units.format_us(time_ns / 1000) if time_ns else _DASH,
        change=_or_dash(units.format_change),
        ratio=_or_dash(lambda ratio: f"{ratio:.2f}x"),
        flop_rate=_or_dash(lambda rate: f"{units.format_flops(rate)}/s"),
        metric=lambda value, name: _or_dash(lambda v: _format_figure(name, v))(value),
        plural=units.plural,
        rate=units.format_rate,
    )
    environment.globals.update(
        roofline.TEMPLATE_FUNCTIONS,
        anchor=anchor,
        describe_reference=describe_reference,
        describe_compile=describe_compile,
        describe_place=describe_place,
        pair_rows=pair_rows,
        most_changed_first=_most_changed_first,
        largest_in_budget=_largest_in_budget,
        job_tables=job_tables,
        sample_plot=plots.sample_plot,
        memory_plot=curves.memory_plot,
        growth_plot=curves.growth_plot,
        METRICS=METRICS,
        MEMORY_KINDS=MEMORY_KINDS,
        inline=lambda name: Markup((folder / name).read_text(encoding="utf-8")),
        COUNTS=COUNTS,
        DASH=_DASH,
        MAX_TABLE_ROWS=MAX_TABLE_ROWS,
    )
    return environment


def _template_folder() -> Path:
    in_wheel = Path(__file__).with_name("templates")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "reports" / "templates"


def _or_dash(format_value: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: _DASH if value is None or not math.isfinite(value) else format_value(value)


def _format_figure(name: str, value: float) -> str:
    # Calls per step are an average, and may have endless decimals.
    return units.format_metric(name, round(value, 3))
