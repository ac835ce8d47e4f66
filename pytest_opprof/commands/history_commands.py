"""`opprof bisect`, `changes`, `history` and `trend`."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from pytest_opprof.commands.printing import BAD_INPUT, FINE, REGRESSED, Commands, write
from pytest_opprof.history.repository import (
    BadInput,
    find_baselines_folder,
    need_commit,
    need_repository,
)
from pytest_opprof.model.units import plural, printable
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError
from pytest_opprof.report import trends
from pytest_opprof.report.files import is_stream, write_whole

INPUT_ERRORS = {BadInput: "", trends.BadResults: "", GitError: "git failed: "}
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def _add_bisect(commands: Commands) -> None:
    command = commands.add_parser(
        "bisect",
        help="find the commits that made tests slower",
        usage="%(prog)s GOOD [BAD] [--json=PATH] [--copy=PATH] [-- PYTEST_ARGS]",
        description="Your work tree, index and refs are only read. Ctrl-C loses one run at most.",
        epilog="Exit status: 0 no regression, 1 found one, 2 bad input.",
    )
    command.add_argument("good", metavar="GOOD", help="a commit from before the regression")
    command.add_argument("bad", metavar="BAD", nargs="?", default="HEAD", help="default: HEAD")
    command.add_argument("--json", type=Path, metavar="PATH", help="write the findings as JSON")
    command.add_argument(
        "--copy",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="use today's version of this file or folder at every commit; may be repeated",
    )
    command.set_defaults(run=_bisect, pytest_args=[])


def _bisect(args: argparse.Namespace) -> int:
    # Imported late: scipy would double the time of other commands.
    from pytest_opprof.history.bisect import output
    from pytest_opprof.history.bisect.bisection import Bisection
    from pytest_opprof.replicas.pool import Pool

    if args.json and (args.json.is_dir() or not is_stream(args.json)):
        # A bad path is refused before the search, and no earlier search's file is left.
        write_whole(args.json, [])
        args.json.unlink()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(Pool()) as pool:
            ends = args.good, args.bad
            bisection = Bisection(ends, args.pytest_args, args.copy, pool, _show_progress)
            findings = bisection.run()
            _show_progress("\n")
            write(output.to_text(findings, bisection.subject))
            if args.json:
                write_whole(args.json, [output.to_json(findings, bisection.subject)])
    except KeyboardInterrupt:
        _show_progress("\ninterrupted; the same command goes on from here\n")
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, usual)
    return REGRESSED if findings.regressed else FINE


def _show_progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _add_baseline_commands(commands: Commands) -> None:
    folder = argparse.ArgumentParser(add_help=False)
    folder.add_argument(
        "--baselines", type=Path, metavar="DIR", help="default: as pytest is configured"
    )

    command = commands.add_parser(
        "changes", parents=[folder], help="what the work tree's baselines accept"
    )
    command.add_argument("ref", metavar="REF", nargs="?", default="HEAD", help="default: HEAD")
    command.add_argument("--markdown", action="store_true", help="print it for a pull request")
    command.set_defaults(run=_changes)

    command = commands.add_parser(
        "history", parents=[folder], help="a page of time, FLOPs and memory over commits"
    )
    command.add_argument(
        "results",
        type=Path,
        metavar="RESULTS",
        nargs="*",
        help="files from --opprof-json, or folders of them (default: the baselines' git history)",
    )
    command.add_argument("--html", type=Path, metavar="PATH", required=True)
    command.set_defaults(run=_history)


def _locate(args: argparse.Namespace) -> tuple[Path, str]:
    top = need_repository(cwd := Path.cwd().resolve())
    return top, find_baselines_folder(top, cwd, args.baselines)


def _changes(args: argparse.Namespace) -> int:
    # Imported late: scipy and jinja2 would double the time of other commands.
    from pytest_opprof.history.changes import find_changes, to_markdown, to_text

    top, folder = _locate(args)
    with tempfile.TemporaryDirectory(prefix="opprof-") as scratch:
        clone = Clone(top, lambda name: Path(scratch), lambda text: _show_progress(f"{text}\n"))
        found = find_changes(clone, folder, need_commit(clone, args.ref))
    if not found.files:
        raise BadInput(
            f"there are no baselines in {folder}, now or at {args.ref}. Record them with "
            "`pytest --opprof-update`, or name their folder with --baselines=DIR"
        )
    write((to_markdown if args.markdown else to_text)(found, args.ref))
    return BAD_INPUT if found.errors else FINE


def _history(args: argparse.Namespace) -> int:
    from pytest_opprof.history.over_time import from_baselines, from_results
    from pytest_opprof.history.page import write_page

    if args.results and args.baselines:
        raise BadInput("give either RESULTS or --baselines, not both")
    if args.html.suffix == ".json" or args.html.resolve() in map(Path.resolve, args.results):
        raise BadInput(f"{args.html}: the page could overwrite results; choose another --html")
    history = from_results(args.results) if args.results else from_baselines(*_locate(args))
    shifts = write_page(args.html, history)
    tests = plural(len({line[:2] for line, _ in history.points}), "measurement")
    stops = plural(len(history.stops), "commit" if history.stored else "run")
    notes = "".join(f"note: {printable(note)}\n" for note in history.notes)
    write(f"{tests} over {stops}, with {plural(shifts, 'shift')}\n{notes}history: {args.html}\n")
    return FINE


def _add_trend(commands: Commands) -> None:
    command = commands.add_parser("trend", help="print results for a tool that keeps history")
    command.add_argument("results", type=Path, metavar="RESULTS", help="from --opprof-json")
    command.add_argument("--format", choices=trends.FORMATS, required=True)
    command.set_defaults(run=_trend)


def _trend(args: argparse.Namespace) -> int:
    write(trends.convert(args.results, args.format))
    return FINE


def add_to(commands: Commands) -> None:
    _add_bisect(commands)
    _add_baseline_commands(commands)
    _add_trend(commands)
