"""The opprof command. It imports neither torch nor pytest."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pytest_opprof.commands import doctor_command, history_commands, trace_commands
from pytest_opprof.commands.printing import refuse
from pytest_opprof.history.repository import BadInput
from pytest_opprof.oldcode.git import GitError
from pytest_opprof.report import trends
from pytest_opprof.traces.readers import BadTrace


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        status: int = args.run(args)
    except (BadTrace, trends.BadResults, BadInput) as error:
        return refuse(str(error))
    except GitError as error:
        return refuse(f"git failed: {error}")
    except OSError as error:
        path = getattr(args, "html", None) or error.filename
        return refuse(f"{path}: {error.strerror or error}")
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] != ["bisect"] or "--" not in words:
        return _parser().parse_args(words)
    # argparse would take the first of pytest's arguments for BAD.
    args = _parser().parse_args(words[: words.index("--")])
    args.pytest_args = words[words.index("--") + 1 :]
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opprof",
        description="Finds the commit behind a slowdown, shows the history of baselines, and reads "
        "traces from torch.profiler, torch_npu, msprof, PyPTO and other tools.",
        epilog="Exit status: 0 fine, 1 regressed or a failed check, 2 bad input.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (trace_commands, history_commands, doctor_command):
        module.add_to(commands)
    return parser


if __name__ == "__main__":
    sys.exit(main())
