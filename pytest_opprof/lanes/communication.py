"""Tells by its name whether a kernel moves data between devices. No trace has a mark for it."""

from __future__ import annotations

import re
from functools import cache

_COLLECTIVE_LIBRARY = re.compile(r"[nrx]ccl|oneccl", re.IGNORECASE)
# XLA names an operation after its instruction.
_XLA_COLLECTIVE = re.compile(
    r"%?(all-(reduce|gather|to-all)|ragged-all-to-all|reduce-scatter|collective-\w+)\b"
)
# Expert parallelism sends tokens to their experts ("dispatch") and back ("combine"). Attention and
# CUB use those words too, so they count only with a sign of such a library.
_EXPERT_EXCHANGE = re.compile(
    r"""
      \b(deep_ep|dpsk::ep|hybrid_ep|uccl|pplx|mori|moe_comm)::.*(dispatch|combine|notify|barrier)
    | (\b|_)(ep|a2a|moe_?a2a|(aclnn)?moe_?distribute)_?(dispatch|combine)
    | \b(dispatch|combine)kernel$  # pplx-kernels, whose namespace has no name
    | all_?(to|2)_?all
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Planning an exchange is local, and a kernel that is fused with one mostly computes.
_COMPUTES = re.compile(r"layout|matmul|gemm|^triton_", re.IGNORECASE)


@cache
def names_communication(name: str) -> bool:
    if _COLLECTIVE_LIBRARY.search(name) or _XLA_COLLECTIVE.match(name):
        return True
    # The types of its parameters say nothing about what a kernel does.
    function = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return bool(_EXPERT_EXCHANGE.search(function)) and not _COMPUTES.search(function)
