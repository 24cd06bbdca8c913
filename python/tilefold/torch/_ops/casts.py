"""Autocast, as PyTorch applies it to a convolution."""

import torch
from torch import Tensor

from ..._frameworks.torch import DTYPE_NAMES


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which autocast wants a convolution of x, if it wants one."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or tensor.dtype is dtype:
        return tensor
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def autocast_parameter(tensor: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """float32 stays, since packing rounds the weights and the kernels add the bias as it is."""
    return tensor if tensor is None or tensor.dtype is torch.float32 else autocast(tensor, dtype)


def check_same_type(x: Tensor, w: Tensor) -> None:
    """Without autocast. The kernels would round float32 weights unasked."""
    if x.dtype is not w.dtype:
        raise TypeError(f"x is {DTYPE_NAMES[x.dtype]}, but must have w's type, {DTYPE_NAMES[w.dtype]}")
