"""A layer's options as PyTorch states them."""

import functools
import json
from typing import Any, NamedTuple

import torch

from ..._options import parse_activation

# Whether dx is wanted, and the types of dw and dbias if they are.
Wanted = tuple[bool, torch.dtype | None, torch.dtype | None]


class Geometry(NamedTuple):
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int


class Recipe(NamedTuple):
    """All of a call but its tensors. `channels_last` is the output's format, or None for PyTorch's."""

    geometry: Geometry
    activation: Any = None
    channels_last: bool | None = None
    input_activation: Any = None
    output_scale: float = 1.0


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


def as_tuples(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_tuples, value)) if isinstance(value, (list, tuple)) else value


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> Recipe:
    geometry, *rest = as_tuples(json.loads(text))
    return Recipe(Geometry(*geometry), *rest)
