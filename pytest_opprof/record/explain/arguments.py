"""Puts into words the arguments that decide which kernel an operator runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_opprof.record.private import argument_names

_LONGEST_LIST = 5  # a stride or a padding; a longer list is data


def describe_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[str, str], ...]:
    """One that is left out has its default, or is None or False, or a plain tensor's layout."""
    described = []
    given = dict(zip(argument_names(operator), args, strict=False)) | dict(kwargs)
    for name, value in given.items():
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            described += _tensor(name, value, is_convolution="convolution" in str(operator))
        elif value is True or type(value) in (int, str) or _is_sizes(value):
            described.append((name, str(value)))
    return tuple(described)


def _tensor(name: str, tensor: torch.Tensor, *, is_convolution: bool) -> list[tuple[str, str]]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return []
    described = []
    if is_convolution and name == "weight":
        described.append(("kernel", "x".join(map(str, tensor.shape[2:]))))
    if "mask" in name or "bias" in name:
        described.append(("a mask" if "mask" in name or "attn" in name else "a bias", ""))
    if not tensor.is_contiguous():
        described.append((f"{'input' if name == 'self' else name}'s layout", _layout(tensor)))
    return described


def _layout(tensor: torch.Tensor) -> str:
    formats = (torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=one) for one in formats):
        return "channels_last"
    if 0 in (strides := tensor.stride()):
        return "expanded"
    return "transposed" if strides[-1] != 1 and 1 in strides else "strided"


def _is_sizes(value: object) -> bool:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _LONGEST_LIST:
        return False
    return all(type(one) is int for one in value)
