"""A call in PyTorch's own operators, and the layout that those would give it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._options import parse_activation
from .recipe import Geometry, Recipe, Wanted, explicit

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
_PLAIN, _TRANSPOSED = ({rank: f"{name}{rank}d" for rank in (1, 2, 3)} for name in ("conv", "conv_transpose"))


def activate(x: Tensor, activation: Any) -> Tensor:
    parsed = parse_activation(activation, "activation")
    if parsed is None:
        return x
    if parsed[0] not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but its name must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[parsed[0]](x, *parsed[1:])


def arranged(x: Tensor, channels_last: bool | None = True, axis: int = 1) -> Tensor:
    """x in this format, in any rank. `axis` has the channels."""
    if not channels_last:
        return x if channels_last is None else x.contiguous()
    moved = x.movedim(axis, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, axis)


def _evenly_padded(geometry: Geometry, w: Tensor) -> tuple[Geometry, list[int]]:
    """PyTorch pads both ends alike. The list has what is left over, in the order of `F.pad`."""
    given = explicit(geometry, w.shape[2:])
    rest = [side - min(pair) for pair in reversed(given.padding) for side in pair]
    return given._replace(padding=tuple(min(pair) for pair in given.padding)), rest


def function_for(geometry: tuple[Any, ...], rank: int) -> tuple[Any, tuple[Any, ...]]:
    """PyTorch's function, and its arguments after the tensors."""
    transposed, stride, padding, extra, dilation, groups = geometry
    if transposed:
        return getattr(F, _TRANSPOSED[rank]), (stride, padding, extra, groups, dilation)
    return getattr(F, _PLAIN[rank]), (stride, padding, dilation, groups)


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, recipe: Recipe, scale: Tensor | None = None
) -> Tensor:
    """All that the kernels can fuse. x is batched, and gives the others its type."""
    geometry, rest = _evenly_padded(recipe.geometry, w)
    function, arguments = function_for(geometry, w.dim() - 2)
    x, w = activate(x, recipe.input_activation), w.to(x.dtype)
    if any(rest) and not geometry.transposed:
        x = F.pad(x, rest)
    if scale is None:
        y = function(x, w, bias if bias is None else bias.to(x.dtype), *arguments)
    else:
        per_channel = (-1, *[1] * (x.dim() - 2))
        y = function(x.float(), w.float(), None, *arguments) * scale.reshape(per_channel)
        y = y if bias is None else y + bias.reshape(per_channel)
    if any(rest) and geometry.transposed:
        y = F.pad(y, [-side for side in rest])
    y = y if residual is None else y + residual
    y = activate(y if recipe.output_scale == 1 else y * recipe.output_scale, recipe.activation)
    return arranged(y.to(x.dtype), recipe.channels_last)


def gradients(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, wanted: Wanted) -> list[Tensor | None]:
    """dx, dw and dbias of the bare convolution, with None for each that is not wanted."""
    (transposed, stride, padding, extra, dilation, groups), rest = _evenly_padded(geometry, w)
    if any(rest):
        x, dy = (x, F.pad(dy, rest)) if transposed else (F.pad(x, rest), dy)
    channels, mask = w.shape[1] * groups if transposed else w.shape[0], [bool(each) for each in wanted]
    dx, *others = torch.ops.aten.convolution_backward(
        dy, x, w.to(x.dtype), [channels], stride, padding, dilation, transposed, extra, groups, mask
    )
    if wanted[0] and any(rest) and not transposed:
        dx = F.pad(dx, [-side for side in rest])
    return [dx if wanted[0] else None, *[kind and each.to(kind) for each, kind in zip(others, wanted[1:], strict=True)]]


def picks_channels_last(geometry: Geometry, x: Tensor, w: Tensor) -> bool:
    """Whether PyTorch's output and input gradient would be channels-last, which depends on the kernel that it picks."""
    if x.stride(1) > x.stride(-1) and w.stride(1) > w.stride(-1):
        return False
    (transposed, stride, padding, extra, dilation, groups), rest = _evenly_padded(geometry, w)
    x, w = x.detach(), w.detach()
    if any(rest) and not transposed:
        x = F.pad(x, rest)
    try:
        backend = torch._C._select_conv_backend(x, w, None, stride, padding, dilation, transposed, extra, groups)
    except RuntimeError:  # a call that PyTorch does not have, such as one that crops at one end
        return False
    if w.dim() == 3:  # which PyTorch runs as 2D
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format
