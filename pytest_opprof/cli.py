"""The opprof command. It imports neither torch nor pytest."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from pytest_opprof.commands.printing import refuse

# A command loads only its own file: importing the rest would take as long as reading a large trace.
_COMMANDS = {
    "trace_commands": ("summary", "diff", "report"),
    "history_commands": ("bisect", "changes", "history", "trend"),
    "doctor_command": ("doctor",),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    named = [file for file, commands in _COMMANDS.items() if words and words[0] in commands]
    modules = [import_module(f"pytest_opprof.commands.{file}") for file in named or _COMMANDS]
    args = _parse(_parser(modules), words)
    prefixes = {kind: text for module in modules for kind, text in module.INPUT_ERRORS.items()}
    try:
        status: int = args.run(args)
    except tuple(prefixes) as error:
        return refuse(f"{prefixes.get(type(error), '')}{error}")
    except OSError as error:
        path = getattr(args, "html", None) or error.filename
        return refuse(f"{path}: {error.strerror or error}")
    return status


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if words[:1] != ["bisect"] or "--" not in words:
        return parser.parse_args(words)
    # argparse would take the first of pytest's arguments for BAD.
    args = parser.parse_args(words[: words.index("--")])
    args.pytest_args = words[words.index("--") + 1 :]
    return args


def _parser(modules: list[ModuleType]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opprof",
        description="Finds the commit behind a slowdown, shows the history of baselines, and reads "
        "traces from torch.profiler, torch_npu, msprof, PyPTO and other tools.",
        epilog="Exit status: 0 fine, 1 regressed or a failed check, 2 bad input.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in modules:
        module.add_to(commands)
    return parser


if __name__ == "__main__":
    sys.exit(main())
