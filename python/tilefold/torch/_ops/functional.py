"""The functions of `tilefold.torch.functional`, which shows no other name."""

from typing import Any

from torch import Tensor
from torch.overrides import is_tensor_like

from ..._options import Activation, PerAxis, per_axis
from . import standard
from .convolve import convolve
from .recipe import Geometry, Recipe
from .routing import PYTORCH, route


def _check_padding(geometry: Geometry) -> None:
    padding = geometry.padding
    if not isinstance(padding, str):
        return
    if geometry.transposed or padding not in ("valid", "same"):
        names = "" if geometry.transposed else ", 'valid' or 'same'"
        raise ValueError(f"padding is {padding!r}, but must be an int or one int per axis{names}")
    if padding == "same" and set(per_axis(geometry.stride, "stride")) != {1}:
        raise ValueError(f"stride is {geometry.stride!r}, but must be 1 with padding 'same'")


def _apply(rank: int, input: Any, weight: Any, bias: Any, geometry: Geometry, activation: Activation) -> Tensor:
    for name, tensor in (("input", input), ("weight", weight), ("bias", input if bias is None else bias)):
        if not (isinstance(tensor, Tensor) or is_tensor_like(tensor)):
            raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a torch.Tensor")
    if isinstance(weight, Tensor) and weight.dim() != rank + 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but needs {rank + 2} axes in {rank}D")
    _check_padding(geometry)
    if (way := route(input, weight, bias)) is PYTORCH:
        function, arguments = standard.function_for(geometry, rank)
        return standard.activate(function(input, weight, bias, *arguments), activation)
    return convolve(input, weight, bias, Recipe(geometry, activation), way)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _apply(1, input, weight, bias, Geometry(False, stride, padding, 0, dilation, groups), activation)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _apply(2, input, weight, bias, Geometry(False, stride, padding, 0, dilation, groups), activation)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return _apply(3, input, weight, bias, Geometry(False, stride, padding, 0, dilation, groups), activation)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return _apply(1, input, weight, bias, Geometry(True, stride, padding, output_padding, dilation, groups), activation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _apply(2, input, weight, bias, Geometry(True, stride, padding, output_padding, dilation, groups), activation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    return _apply(3, input, weight, bias, Geometry(True, stride, padding, output_padding, dilation, groups), activation)
