"""One convolution by PyTorch's rules: autocast, cuDNN's tf32 flag, and inputs without a batch axis."""

from typing import Any

import torch
from torch import Tensor

from .._call import Weights, call
from .._frameworks.torch import is_recording
from . import _operator, _rehearsal
from ._geometry import Geometry, options_for

_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(x: Tensor) -> bool:
    """Whether a call on x may go around PyTorch's dispatcher, which would cost more than the call."""
    return not torch.compiler.is_compiling() and type(x) in _PLAIN and not x.is_meta and not is_recording()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which autocast wants a convolution of x, if it wants one."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = "cuda" if x.is_cuda else _rehearsal.device_type(x)
    return torch.get_autocast_dtype(kind) if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    eligible = dtype is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def autocast_bias(bias: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    return bias if bias is None or bias.dtype == torch.float32 else autocast(bias, dtype)  # kernels read float32 too


def run(
    x: Tensor, weights: Weights, geometry: Geometry, activation: Any, channels_last: bool | None, first: bool
) -> Tensor:
    """x is plain and batched. On a layer's `first` call, the model's other layers may be compiled too."""
    options = options_for(geometry, activation, _operator.precision_for(x.dtype, x.is_cuda))
    if first and x.is_cuda:
        _rehearsal.compile_with_model(options, weights, x, channels_last)
    return call(options, weights, x, None, None, channels_last)


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    activation: Any = None,
    channels_last: bool | None = None,
    first: bool = False,
    frozen: bool = False,
) -> Tensor:
    """Reads the weights anew. `channels_last` overrules the output's format; `frozen` is for a rehearsal."""
    if x.dim() == w.dim() - 1:
        return convolve(x.unsqueeze(0), w, bias, geometry, activation, channels_last, first).squeeze(0)
    if (dtype := autocast_dtype(x)) is not None:
        x, w, bias = autocast(x, dtype), autocast(w, dtype), autocast_bias(bias, dtype)
    if is_plain(x) and type(w) in _PLAIN:
        return run(x, Weights(w, bias), geometry, activation, channels_last, first)
    if x.is_meta and (rehearsal := _rehearsal.current()):
        return rehearsal.convolve(x, w, bias, geometry, activation, channels_last, frozen)
    return _operator.convolve(x, w, bias, geometry, activation, channels_last)
