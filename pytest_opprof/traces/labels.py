"""The ranges that recording adds to a trace, and that counting reads back."""

from __future__ import annotations

from typing import NamedTuple

STEP = "opprof::step"
SITE = "opprof::site "
PROFILER_STEP = "ProfilerStep#"
PAUSED = "opprof::paused"
PADDING = "opprof::padding"
WAITING = "opprof::waiting for threads"
# Stands for a launch in a trace that has no runtime calls to rely on.
IMPLIED_LAUNCH = "torch_to_npu"
UNANSWERED_LAUNCH = "Launch of a lost Kernel"
COMPILED_REGION = "Torch-Compiled Region"
INDUCTOR_GRAPH = "## Call CompiledFxGraph"
CPU_KERNEL = "cpp_"
PACKAGED_MODEL = "AOTInductor model"
COMPILER_ARG = "compiler"
NODES_ARG = "graph nodes"
GUARDS_ARG = "guards"
SITE_ARG = "site"
GRAPH_BREAK_ARG = "graph break"
BATCH_ARG = "batch"  # PyPTO stitches loop iterations into batches, and runs those one by one
SPLIT_REDUCTION_ARG = "split reduction"


def compile_id(region_name: str) -> str:
    """The "0/1" of "Torch-Compiled Region: 0/1": the frame, and which compilation of it."""
    return region_name.rpartition(" ")[2]


PREFIX = "opprof::collective "


class CollectiveMark(NamedTuple):
    kind: str  # such as "all_reduce"
    ranks: int
    size_bytes: int

    @property
    def label(self) -> str:
        return f"{PREFIX}{self.kind} among {self.ranks} ranks, {self.size_bytes} bytes"

    @classmethod
    def from_label(cls, label: str) -> CollectiveMark:
        kind, _, ranks, _, size_bytes, _ = label.removeprefix(PREFIX).split()
        return cls(kind, int(ranks), int(size_bytes))
