"""Shares memory with the tensors of other libraries."""

import sys
from typing import Any

import numpy as np

from tensmith.dtypes import Array, bfloat16


def from_dlpack(tensor: Any) -> Array:
    """NumPy cannot take bfloat16 by DLPack, so PyTorch's passes as 16-bit integers."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return np.from_dlpack(tensor)
    if tensor.dtype == torch.bfloat16 and not tensor.requires_grad:  # the view would drop the gradient unnoticed
        return from_dlpack(tensor.view(torch.int16)).view(bfloat16.numpy)
    return np.from_dlpack(tensor.resolve_neg())
