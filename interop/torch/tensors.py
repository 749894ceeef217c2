"""PyTorch's dtypes and tensors as NumPy's, and back. Nothing here copies memory."""

from __future__ import annotations

import functools

import numpy as np
import torch

from ...framework.errors import DTypeError
from ...framework.types.dtypes import Array, DType, as_dtype, bfloat16


@functools.cache
def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except DTypeError:
        raise DTypeError(f"opgraph has no {dtype}") from None


def require_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor that no variable can stand for."""
    dtype_of(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise DTypeError("opgraph has no sparse or nested tensors")


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:  # PyTorch does not know NumPy's, which is an extension.
        return to_array(tensor.detach().view(torch.int16)).view(bfloat16())
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def share_memory(first: object, second: object) -> bool:
    """Whether both are tensors, real or fake, on one storage."""
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return False
    return torch._C._is_alias_of(first, second)  # pyright: ignore[reportAttributeAccessIssue]
