"""`opprof doctor`."""

from __future__ import annotations

import argparse
import re

import msgspec

from pytest_opprof.commands.printing import FINE, REGRESSED, Commands, write
from pytest_opprof.model.units import printable

INPUT_ERRORS: dict[type[Exception], str] = {}


def add_to(commands: Commands) -> None:
    command = commands.add_parser("doctor", help="check that measuring works on this machine")
    command.add_argument("--device", type=_device, metavar="NAME", help="such as cpu or cuda:1")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_doctor)


def _device(text: str) -> str:
    if re.fullmatch(r"[a-z_]+(:\d+)?", text) is None:
        raise argparse.ArgumentTypeError(f"expected a device such as cpu or cuda:1, not {text!r}")
    return text


def _doctor(args: argparse.Namespace) -> int:
    from pytest_opprof.doctor.examination import examine

    checks = []
    with examine(args.device) as (device, pending):
        write("" if args.json else f"Checking {device}, which takes up to a few minutes\n")
        for check in pending:
            checks.append(check)
            line = f"{'ok' if check.ok else 'FAILED':6}  {check.name:25}  {printable(check.detail)}"
            write("" if args.json else f"{line}\n")
    if args.json:
        write(
            msgspec.json.format(msgspec.json.encode({"device": device, "checks": checks})) + b"\n"
        )
    return FINE if all(check.ok for check in checks) else REGRESSED
