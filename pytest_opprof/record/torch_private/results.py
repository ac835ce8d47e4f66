"""What a step returns: whether it can be kept while more steps run, and a copy of it."""

from __future__ import annotations

import sys
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from pytest_opprof.record.torch_private.fake import holds_data

_LARGE_BYTES = 64 << 20  # under a hundredth of any accelerator's memory


def is_costly_to_keep(result: Any) -> bool:
    """On an accelerator, an autograd graph doubles the activations.

    Under `mode="reduce-overhead"` it also keeps CUDA graphs from being recorded, and the next
    replay overwrites any earlier result.
    """
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if not (on_device := [t for t in tensors if holds_data(t) and t.device.type != "cpu"]):
        return False
    size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in on_device)
    has_graph = any(tensor.grad_fn is not None for tensor in on_device)
    return has_graph or size_bytes > _LARGE_BYTES or _replays_graphs()


def _replays_graphs() -> bool:
    trees = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    return bool(getattr(trees, "tree_manager_containers", None))


def copy_arrays(result: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, numpy.ndarray) else leaf

    return tree_map(copy, result)
