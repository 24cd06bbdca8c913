"""A layer's options as PyTorch states them."""

import functools
import json
from typing import Any, NamedTuple

import torch

from .. import _core
from .._options import make_options, parse_activation


class Geometry(NamedTuple):
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int


class Recipe(NamedTuple):
    """All of a call but its tensors. `channels_last` overrules the output's format."""

    geometry: Geometry
    activation: Any = None
    channels_last: bool | None = None
    input_activation: Any = None
    output_scale: float = 1.0


def precision_for(dtype: torch.dtype, on_cuda: bool) -> str | None:
    # This is cudnn.conv.fp32_precision, without the microseconds of its Python wrappers.
    relaxed = on_cuda and dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return "tf32" if relaxed else None


def _make(recipe: Recipe, precision: str | None) -> _core.Options:
    return make_options(
        **recipe.geometry._asdict(),
        activation=recipe.activation,
        input_activation=recipe.input_activation,
        output_scale=recipe.output_scale,
        precision=precision,
    )


_remembered = functools.lru_cache(maxsize=1024)(_make)


def options_for(recipe: Recipe, precision: str | None) -> _core.Options:
    try:
        return _remembered(recipe, precision)
    except TypeError:  # a list cannot be a key; a wrong type raises again below
        pass
    return _make(recipe, precision)


def spread(value: Any, name: str, rank: int) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is {value!r}, but needs one value, or one for each of {rank} spatial axes")
    return values * (rank // len(values))


def explicit(geometry: Geometry, kernel: Any) -> Geometry:
    """The same geometry with a value for each axis, and the padding as (begin, end) pairs."""
    rank = len(kernel)
    stride, dilation = spread(geometry.stride, "stride", rank), spread(geometry.dilation, "dilation", rank)
    if geometry.padding == "same":
        totals = [(int(kernel[i]) - 1) * dilation[i] for i in range(rank)]
        padding = [(total // 2, total - total // 2) for total in totals]
    else:
        given = spread(0 if geometry.padding == "valid" else geometry.padding, "padding", rank)
        padding = [tuple(each) if isinstance(each, (tuple, list)) else (each, each) for each in given]
    extra = spread(geometry.output_padding, "output_padding", rank)
    return Geometry(geometry.transposed, tuple(stride), tuple(padding), tuple(extra), tuple(dilation), geometry.groups)


def to_text(recipe: Recipe, kernel: Any) -> str:
    """The dispatcher converts one string much faster than a dozen lists and numbers."""
    activation = parse_activation(recipe.activation, "activation")
    return json.dumps(recipe._replace(geometry=explicit(recipe.geometry, kernel), activation=activation), default=int)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> Recipe:
    geometry, *rest = _as_tuples(json.loads(text))
    return Recipe(Geometry(*geometry), *rest)
