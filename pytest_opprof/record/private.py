"""Small private torch interfaces. Those with a file of their own: dynamo, events, quiet, rivals."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "third_party_backend"]


def third_party_backend() -> str:
    """The name that a PrivateUse1 backend has given itself."""
    return str(torch._C._get_privateuse1_backend_name())
