"""tilefold as one registered operator, for tracers and torch.compile.

It is a composite: Dynamo and `torch.export` see one node, and AOTAutograd traces through it, down to the casts, the
copies and the kernels of registered.py. So Inductor can fuse the casts and the copies with their neighbours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import version
from ..._frameworks.torch import is_tracked
from ..._options import parse_activation
from . import autograd, folding, kernels, registered, standard
from .casts import autocast, autocast_parameter, check_same_type
from .recipe import Geometry, Recipe, explicit
from .registered import library
from .routing import DTYPES, is_direct, is_traced

_THIN_CHANNELS = 8  # kernels gather an input with fewer, so its layout is not worth a copy


def composite(function: Callable[..., Any]) -> Any:
    """Registers an annotated function of tensors, and returns the operator."""
    name = f"_{function.__name__}"
    library.define(name + torch.library.infer_schema(function, mutates_args=()))
    library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.tilefold, name).default


def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    transposed: bool,
    stride: Sequence[int],
    padding: Sequence[int],
    padding_end: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_activation: str | None,
    input_parameters: Sequence[float],
    output_scale: float,
    activation: str | None,
    parameters: Sequence[float],
    channels_last: bool | None,
    dtype: torch.dtype | None,
    version: str,  # keeps PyTorch's cache from answering with what another version traced
    scale: Tensor | None = None,
) -> Tensor:
    strides, begin, end, extra, dilations = (
        tuple(map(int, each)) for each in (stride, padding, padding_end, output_padding, dilation)
    )
    recipe = Recipe(
        Geometry(transposed, strides, tuple(zip(begin, end, strict=True)), extra, dilations, int(groups)),
        activation and (activation, *parameters),
        channels_last,
        input_activation and (input_activation, *input_parameters),
        output_scale,
    )
    x, w, bias = autocast(x, dtype), autocast_parameter(w, dtype), autocast_parameter(bias, dtype)
    if dtype is None:
        check_same_type(x, w)
    tensors = x, w, bias, residual, scale
    traced = is_traced(*tensors)
    if x.dtype not in DTYPES or not (traced or is_direct(*tensors)):
        return standard.convolve(x, w, bias, residual, recipe, scale)
    if channels_last:
        x = standard.arranged(x) if x.shape[1] >= _THIN_CHANNELS else x
        residual = residual if residual is None else standard.arranged(residual)
    elif channels_last is None:
        recipe = recipe._replace(channels_last=standard.picks_channels_last(recipe.geometry, x, w))
    if scale is None:
        y = autograd.convolve(x, w, bias, residual, recipe, traced)
    elif is_tracked(tensors):
        y = autograd.convolve(x, folding.scale_outputs(w, scale, transposed, groups), bias, residual, recipe, traced)
    else:
        y = (registered.forward if traced else kernels.forward)(x, w, bias, residual, recipe, scale)
    return standard.convolve(x, w, bias, residual, recipe, scale) if y is None else y


# The operator that stored programs name has no scale. The compile back end uses its overload.
_SCALED = torch.library.infer_schema(_convolve, mutates_args=())
for _name, _schema in (("_convolve", _SCALED.replace(", Tensor? scale=None", "")), ("_convolve.scaled", _SCALED)):
    library.define(_name + _schema)
    library.impl(_name, _convolve, "CompositeImplicitAutograd")
CONVOLVE, CONVOLVE_SCALED = torch.ops.tilefold._convolve.default, torch.ops.tilefold._convolve.scaled


def arguments_for(recipe: Recipe, kernel: Any, dtype: torch.dtype | None) -> dict[str, Any]:
    """Those of the operator that are not tensors. The recipe is one that PyTorch's signatures can state."""
    geometry = explicit(recipe.geometry, kernel)
    name, *parameters = parse_activation(recipe.activation, "activation") or (None,)
    return {
        "transposed": geometry.transposed,
        "stride": list(geometry.stride),
        "padding": [pair[0] for pair in geometry.padding],
        "padding_end": [pair[1] for pair in geometry.padding],
        "output_padding": list(geometry.output_padding),
        "dilation": list(geometry.dilation),
        "groups": geometry.groups,
        "input_activation": None,
        "input_parameters": [],
        "output_scale": 1.0,
        "activation": name,
        "parameters": parameters,
        "channels_last": recipe.channels_last,
        "dtype": dtype,
        "version": version,
    }


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype | None) -> Tensor:
    return CONVOLVE(x, w, bias, None, *arguments_for(recipe, w.shape[2:], dtype).values())
