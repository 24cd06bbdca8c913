"""A call in PyTorch's own operators: for ONNX, for `torch.func`, and for the parts that autograd must see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from .._options import parse_activation
from ._geometry import Recipe, explicit

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "clamp": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
}


def is_transforming() -> bool:
    """Whether forward-mode autograd or a transform of `torch.func` is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def activate(x: Tensor, activation: Any) -> Tensor:
    parsed = parse_activation(activation, "activation")
    if parsed is None:
        return x
    if parsed[0] not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but its name must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[parsed[0]](x, *parsed[1:])


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, recipe: Recipe) -> Tensor:
    """x and w are of one type. A transposed layer's padding is the same at both ends, as PyTorch's always is."""
    transposed, stride, pairs, extra, dilation, groups = explicit(recipe.geometry, w.shape[2:])
    x = activate(x, recipe.input_activation)
    padding = [min(pair) for pair in pairs]
    if any(begin != end for begin, end in pairs):
        x = F.pad(x, [side - min(pair) for pair in reversed(pairs) for side in pair])
    bias = bias if bias is None else bias.to(x.dtype)
    if transposed:
        y = getattr(F, f"conv_transpose{len(pairs)}d")(x, w, bias, stride, padding, extra, groups, dilation)
    else:
        y = getattr(F, f"conv{len(pairs)}d")(x, w, bias, stride, padding, dilation, groups)
    y = y if residual is None else y + residual
    return activate(y if recipe.output_scale == 1 else y * recipe.output_scale, recipe.activation)
