"""`opprof summary`, `diff` and `report`, which read trace files and folders of ranks."""

from __future__ import annotations

import argparse
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_opprof.commands.printing import FINE, REGRESSED, Commands, refuse, write
from pytest_opprof.lanes.stragglers import Job, Rank, analyse_job, reduce_rank
from pytest_opprof.lanes.totals import summarise
from pytest_opprof.model.headroom import Headroom
from pytest_opprof.model.units import name_ranks
from pytest_opprof.report import headroom_text, summary
from pytest_opprof.report.job_tables import job_timeline, with_job_keys, zero_ns
from pytest_opprof.report.privacy import HomeHider, without_host
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.readers import BadTrace, RankFile, find_ranks, read_trace

if TYPE_CHECKING:
    from pytest_opprof.judge.trace_files import MeasuredJob
    from pytest_opprof.report.timeline import Shown

INPUT_ERRORS = {BadTrace: ""}
# No device lies outside these, in TFLOP/s or in GB/s. A larger figure is in the wrong unit.
_LEAST, _MOST = 1e-6, 1e6


def headroom_flags() -> argparse.ArgumentParser:
    """A parent for a command's parser."""
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument(
        "--headroom", action="store_true", help="say how far a step is from the hardware's limit"
    )
    flags.add_argument(
        "--peak-tflops",
        action="append",
        default=[],
        type=_tflops,
        metavar="[DTYPE=]N",
        help="the device's peak, for one dtype or for all; may be repeated; implies --headroom",
    )
    flags.add_argument(
        "--peak-gb-per-s", type=_peak, metavar="N", help="its memory bandwidth; implies --headroom"
    )
    return flags


def headroom_of(trace: Trace, args: argparse.Namespace) -> Headroom | None:
    """None unless the flags ask for it."""
    if not (args.headroom or args.peak_tflops or args.peak_gb_per_s):
        return None
    from pytest_opprof.headroom.assessment import headroom_of_file

    flops_per_s = {dtype: 1e12 * tflops for dtype, tflops in args.peak_tflops}
    return headroom_of_file(trace, flops_per_s, args.peak_gb_per_s and 1e9 * args.peak_gb_per_s)


def _tflops(text: str) -> tuple[str, float]:
    from pytest_opprof.headroom.assessment import EVERY_DTYPE
    from pytest_opprof.headroom.published_peaks import DTYPES

    dtype, _, number = text.rpartition("=")
    if dtype not in (EVERY_DTYPE, *(known := (*DTYPES, "int8"))):
        raise argparse.ArgumentTypeError(f"the dtypes are {', '.join(known)}, not {dtype!r}")
    return dtype, _peak(number)


def _peak(text: str) -> float:
    try:
        if _LEAST <= (value := float(text)) <= _MOST:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected a number such as 312, in the unit of the flag's name, not {text!r}"
    )


class JobFolder:
    def __init__(self, folder: Path, files: Sequence[RankFile], lanes: Sequence[str]) -> None:
        self._folder, self._lanes = folder, lanes
        self._paths = {file.rank: file.path for file in files}
        self.ranks = list(self._paths)
        self._world_size = max(file.world_size or 0 for file in files) or None

    def read(self, rank: int) -> Trace:
        return read_trace(self._paths[rank], self._lanes)

    def analyse(self, also: Callable[[int, Trace], object] = lambda rank, trace: None) -> Job:
        """`also` gets each trace while it is in memory."""

        def reduced(rank: int) -> Rank:
            also(rank, trace := self.read(rank))
            return reduce_rank(rank, self._paths[rank].relative_to(self._folder).as_posix(), trace)

        return analyse_job(list(map(reduced, self.ranks)), self._world_size)

    def measure(self) -> MeasuredJob:
        # Imported late: scipy would double the time of a summary.
        from pytest_opprof.judge.trace_files import Measured, MeasuredJob, measure

        ranks: dict[int, Measured] = {}
        job = self.analyse(lambda rank, trace: ranks.setdefault(rank, measure(trace)))
        return MeasuredJob(job, ranks)

    def timelines(self, job: Job, explained: int, side: str = "") -> Iterator[Shown]:
        """All ranks in brief, then each in full. One `side` of a diff has just the explained."""
        from pytest_opprof.report.timeline import Shown

        zero, clock = zero_ns(job), side or "job"
        yield Shown(f"{side}all ranks", job_timeline(job), clock, zero, explained=False)
        for rank in job.ranks:
            if (is_explained := rank.number == explained) or not side:
                yield Shown(
                    f"{side}rank {rank.number}",
                    self.read(rank.number),
                    clock,
                    zero + rank.clock_ahead_ns,
                    explained=is_explained,
                    sharing=1 if is_explained else len(job.ranks) - 1,
                )


def add_to(commands: Commands) -> None:
    lanes = argparse.ArgumentParser(add_help=False)
    lanes.add_argument(
        "--lanes",
        action="append",
        default=[],
        metavar="PATTERN",
        help="in a generic Chrome trace, the lanes whose events are kernels; may be repeated",
    )

    both = [lanes, headroom_flags()]

    command = commands.add_parser("summary", parents=both, help="totals and findings")
    command.add_argument(
        "trace", type=Path, metavar="TRACE", help="a file, or a folder with one for each rank"
    )
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_summary)

    command = commands.add_parser("diff", parents=[lanes], help="a verdict on NEW against OLD")
    command.add_argument("old", type=Path, metavar="OLD")
    command.add_argument("new", type=Path, metavar="NEW")
    command.add_argument("--json", action="store_true", help="print JSON, as --opprof-json does")
    command.add_argument("--html", type=Path, metavar="PATH", help="write a report")
    command.add_argument(
        "--tolerance", type=_fraction, metavar="FRACTION", help="accepted slowdown (default: 0.1)"
    )
    command.set_defaults(run=_diff)

    command = commands.add_parser("report", parents=both, help="an HTML report with timelines")
    command.add_argument("traces", type=Path, metavar="TRACE", nargs="+")
    command.add_argument("--html", type=Path, metavar="PATH", required=True)
    command.set_defaults(run=_report)


def _fraction(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a fraction such as 0.1, not {text!r}")


def _open(path: Path, args: argparse.Namespace) -> Trace | JobFolder:
    files = find_ranks(path)
    return JobFolder(path, files, args.lanes) if files else read_trace(path, args.lanes)


def _summary(args: argparse.Namespace) -> int:
    source, job = _open(args.trace, args), None
    if isinstance(source, JobFolder):
        job = source.analyse()
        source = source.read(job.slowest.number)
    found = summarise(source)
    room = headroom_of(source, args)
    write(summary.to_json(found, room, job) if args.json else summary.to_text(found, job))
    if room and not args.json:
        write(f"\n{headroom_text.to_text(room)}")
    return FINE


def _diff(args: argparse.Namespace) -> int:
    # Imported late: scipy and jinja2 would double the time of a summary.
    from pytest_opprof.judge.trace_files import judge_jobs, judge_traces
    from pytest_opprof.report.json import to_json
    from pytest_opprof.report.message import explanation

    _protect(args.html, [args.old, args.new])
    old, new = (_open(path, args) for path in (args.old, args.new))
    traces: Iterable[Shown | tuple[str, Trace]]
    jobs = {}
    if isinstance(old, Trace) and isinstance(new, Trace):
        result = judge_traces(_name(args.new), new, old, args.tolerance)
        new_name, old_name = _names([args.new, args.old])
        traces = [(f"new: {new_name}", new), (f"old: {old_name}", old)]
    elif isinstance(old, JobFolder) and isinstance(new, JobFolder) and old.ranks == new.ranks:
        before, after = old.measure(), new.measure()
        result, rank = judge_jobs(_name(args.new), after, before, args.tolerance)
        jobs = {"new": after.job, "old": before.job}
        traces = itertools.chain(
            new.timelines(after.job, rank, "new: "), old.timelines(before.job, rank, "old: ")
        )
    else:
        old_holds, new_holds = (
            name_ranks(job_folder.ranks) if isinstance(job_folder, JobFolder) else "one trace"
            for job_folder in (old, new)
        )
        return refuse(
            f"the traces cannot be compared: {args.old} holds {old_holds}, and {args.new} holds "
            f"{new_holds}; give the same ranks, or one trace from each"
        )
    if args.html:
        from pytest_opprof.report.html import write_report

        facts = {"traces": "old against new"}
        write_report(args.html, [result], lambda _: traces, facts, jobs=lambda _: jobs)
    if args.json:
        write(with_job_keys(to_json([result]), **jobs) if jobs else to_json([result]))
    else:
        write("\n  ".join(explanation(result)) + "\n")
    if result.verdict == "unmeasured":
        return refuse(f"the traces cannot be compared: {result.reason}")
    return REGRESSED if result.fails else FINE


def _report(args: argparse.Namespace) -> int:
    from pytest_opprof.judge.trace_files import judge_jobs, judge_traces
    from pytest_opprof.report.html import write_report

    _protect(args.html, args.traces)
    results = []
    traces: dict[str, Iterable[Shown | tuple[str, Trace]]] = {}
    jobs: dict[str, dict[str, Job]] = {}
    for number, (path, short) in enumerate(zip(args.traces, _names(args.traces), strict=True), 1):
        name = f"{short} ({number})" if short in traces else short
        if isinstance(source := _open(path, args), Trace):
            result, traces[name] = judge_traces(name, source), [("trace", source)]
            result.headroom = headroom_of(source, args)
        else:
            measured = source.measure()
            result, rank = judge_jobs(name, measured)
            traces[name], jobs[name] = source.timelines(measured.job, rank), {"": measured.job}
            result.headroom = headroom_of(source.read(rank), args)
        results.append(result)
    write_report(
        args.html,
        results,
        lambda result: traces[result.test],
        {},
        gated=False,
        jobs=lambda result: jobs.get(result.test, {}),
    )
    write(f"report: {args.html}\n")
    return FINE


def _name(path: Path) -> str:
    return without_host(Path(os.path.abspath(path)).name).encode(errors="replace").decode()


def _names(paths: Sequence[Path]) -> list[str]:
    """Each with as many of its folders as tell it from the others."""
    hider = HomeHider()
    whole = [Path(hider.text(os.path.abspath(path))) for path in paths]
    parts = [[without_host(part) for part in path.parts] for path in whole]
    names = []
    for own in parts:
        count = 1
        while any(other != own and other[-count:] == own[-count:] for other in parts):
            count += 1
        names.append(Path(*own[-count:]).as_posix().encode(errors="replace").decode())
    return names


def _protect(output: Path | None, inputs: Sequence[Path]) -> None:
    if output is None:
        return
    files = [*inputs, *(file.path for path in inputs for file in find_ranks(path))]
    if any(output.resolve() == path.resolve() for path in files):
        raise BadTrace(f"{output}: the report would overwrite this trace; choose another --html")
