"""The opprof command. It imports neither torch nor pytest."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pytest_opprof.analysis.lanes.summary import summarise
from pytest_opprof.model.units import printable
from pytest_opprof.report import summary, trends
from pytest_opprof.report.privacy import without_host
from pytest_opprof.trace.model import Trace
from pytest_opprof.trace.readers import BadTrace, read_trace

_FINE, _REGRESSED, _BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except (BadTrace, trends.BadResults) as error:
        return _refuse(str(error))
    except OSError as error:
        path = getattr(args, "html", None) or error.filename
        return _refuse(f"{path}: {error.strerror or error}")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opprof",
        description="Reads traces from torch.profiler, torch_npu, msprof, PyPTO and other tools.",
        epilog="Exit status: 0 fine, 1 regressed or a failed check, 2 bad input.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    lanes = argparse.ArgumentParser(add_help=False)
    lanes.add_argument(
        "--lanes",
        action="append",
        default=[],
        metavar="PATTERN",
        help="in a generic Chrome trace, the lanes whose events are kernels; may be repeated",
    )

    command = commands.add_parser("summary", parents=[lanes], help="totals and findings")
    command.add_argument("trace", type=Path, metavar="TRACE", help="a file or an output folder")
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

    command = commands.add_parser("report", parents=[lanes], help="an HTML report with timelines")
    command.add_argument("traces", type=Path, metavar="TRACE", nargs="+")
    command.add_argument("--html", type=Path, metavar="PATH", required=True)
    command.set_defaults(run=_report)

    command = commands.add_parser("trend", help="print results for a tool that keeps history")
    command.add_argument("results", type=Path, metavar="RESULTS", help="from --opprof-json")
    command.add_argument("--format", choices=trends.FORMATS, required=True)
    command.set_defaults(run=_trend)

    command = commands.add_parser("doctor", help="check that measuring works on this machine")
    command.add_argument("--device", type=_device, metavar="NAME", help="such as cpu or cuda:1")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_doctor)
    return parser


def _fraction(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a fraction such as 0.1, not {text!r}")


def _device(text: str) -> str:
    if re.fullmatch(r"[a-z_]+(:\d+)?", text) is None:
        raise argparse.ArgumentTypeError(f"expected a device such as cpu or cuda:1, not {text!r}")
    return text


def _summary(args: argparse.Namespace) -> int:
    found = summarise(read_trace(args.trace, args.lanes))
    _print(summary.to_json(found) if args.json else summary.to_text(found))
    return _FINE


def _diff(args: argparse.Namespace) -> int:
    # Imported late: scipy and jinja2 would double the time of a summary.
    from pytest_opprof.judge.traces import judge_traces
    from pytest_opprof.report.json import to_json
    from pytest_opprof.report.message import explanation

    _protect(args.html, [args.old, args.new])
    old, new = (read_trace(path, args.lanes) for path in (args.old, args.new))
    result = judge_traces(_name(args.new), new, old, args.tolerance)
    if args.html:
        from pytest_opprof.report.html import write_report

        traces = [(f"new: {_name(args.new)}", new), (f"old: {_name(args.old)}", old)]
        write_report(args.html, [result], lambda _: traces, {"traces": "old against new"})
    _print(to_json([result]) if args.json else "\n  ".join(explanation(result)) + "\n")
    if result.verdict == "unmeasured":
        return _refuse(f"the traces cannot be compared: {result.reason}")
    return _REGRESSED if result.fails else _FINE


def _report(args: argparse.Namespace) -> int:
    from pytest_opprof.judge.traces import judge_traces
    from pytest_opprof.report.html import write_report

    _protect(args.html, args.traces)
    traces: dict[str, Trace] = {}
    for number, path in enumerate(args.traces, 1):
        name = _name(path)
        traces[f"{name} ({number})" if name in traces else name] = read_trace(path, args.lanes)
    results = [judge_traces(name, trace) for name, trace in traces.items()]
    write_report(
        args.html, results, lambda result: [("trace", traces[result.test])], {}, gated=False
    )
    _print(f"report: {args.html}\n")
    return _FINE


def _trend(args: argparse.Namespace) -> int:
    _print(trends.convert(args.results, args.format))
    return _FINE


def _doctor(args: argparse.Namespace) -> int:
    from pytest_opprof.doctor.examination import examine

    checks = []
    with examine(args.device) as (device, pending):
        _print("" if args.json else f"Checking {device}, which takes a minute or two\n")
        for check in pending:
            checks.append(check)
            line = f"{'ok' if check.ok else 'FAILED':6}  {check.name:17}  {printable(check.detail)}"
            _print("" if args.json else f"{line}\n")
    if args.json:
        _print(
            msgspec.json.format(msgspec.json.encode({"device": device, "checks": checks})) + b"\n"
        )
    return _FINE if all(check.ok for check in checks) else _REGRESSED


def _name(path: Path) -> str:
    return without_host(Path(os.path.abspath(path)).name).encode(errors="replace").decode()


def _protect(output: Path | None, inputs: Sequence[Path]) -> None:
    if output and any(output.resolve() == path.resolve() for path in inputs):
        raise BadTrace(f"{output}: the report would overwrite this trace; choose another --html")


def _print(output: str | bytes) -> None:
    if isinstance(output, str):
        output = output.encode(sys.stdout.encoding or "utf-8", errors="backslashreplace")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; the exit status still holds
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(message: str) -> int:
    print(f"opprof: {message}", file=sys.stderr)
    return _BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
