"""program.json, in which CANN's PyPTO lists what each compiled function (a "leaf") does.

A swimlane knows a leaf by its hash, which changes with the tile sizes. Its operations do not.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

# It is read whole. 256 tasks take 6.5 MB, so this allows some ten thousand.
_MOST_BYTES = 256 << 20
# What the compiler adds to move, align and synchronise tiles. It varies with their sizes.
_PLUMBING = re.compile(
    r"COPY|SYNC|_ALLOC$|_TO_|^(BAR\.|PHASE|PAIR)|^(EXPAND|BRCB|VIEW|ASSEMBLE|RESHAPE|NOP)$"
)


class Leaf(NamedTuple):
    name: str
    splits_reduction: bool


class _Operation(Struct, gc=False):
    opcode: str = ""


class _Function(Struct):
    hash: str | int = ""
    operations: list[_Operation] = []


class _Program(Struct):
    functions: list[_Function] = []


def read_leaves(swimlane: Path, notes: list[str]) -> dict[str, Leaf]:
    """By hash, so another run's file does no harm. The simulator writes it one folder up."""
    files = (folder / "program.json" for folder in swimlane.resolve().parents[:2])
    if (path := next((file for file in files if file.is_file()), None)) is None:
        return {}
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"over {_MOST_BYTES >> 20} MiB")
        program = msgspec.json.decode(path.read_bytes(), type=_Program)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        notes.append("program.json is damaged or too large, so tasks without a label go by hash.")
        return {}
    return {str(function.hash): _describe(function) for function in program.functions}


def _describe(function: _Function) -> Leaf:
    opcodes = {operation.opcode for operation in function.operations}
    names = {code.lower().removesuffix("_single") for code in opcodes if not _PLUMBING.search(code)}
    # PAIRSUM, PAIRMAX and the like merge the parts of a reduced axis.
    splits_reduction = any(code.startswith("PAIR") for code in opcodes)
    return Leaf("+".join(sorted(names)) or "data movement", splits_reduction)
