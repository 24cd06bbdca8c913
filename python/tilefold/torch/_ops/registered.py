"""The kernels as registered operators, which are what a traced or a compiled graph calls."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import ahead, kernels, standard
from .kept import Kept
from .kernels import new
from .recipe import Recipe, Wanted, from_text, to_text

# Stored programs name these operators, so a schema never changes.
library = torch.library.Library("tilefold", "DEF")
_FORWARD = "Tensor x, Tensor w, Tensor? bias, Tensor? residual, str recipe, str keep"
library.define(f"_forward({_FORWARD}) -> Tensor")
library.define(f"_forward.scaled({_FORWARD}, Tensor scale) -> Tensor")
library.define(
    "_backward(Tensor dy, Tensor x, Tensor w, str recipe, bool dx, ScalarType? dw, ScalarType? dbias) -> Tensor[]"
)


def forward(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, recipe: Recipe, scale: Tensor | None = None
) -> Tensor:
    """The recipe has a format."""
    if ahead.is_tracing_for_cuda(x):
        kernels.compile_forward(recipe, x, w, bias, scale, residual)
    arguments = x, w, bias, residual, to_text(recipe, w.shape[2:]), ""
    operator = torch.ops.tilefold._forward
    return operator.default(*arguments) if scale is None else operator.scaled(*arguments, scale)


def backward(dy: Tensor, x: Tensor, w: Tensor, recipe: Recipe, wanted: Wanted) -> Any:
    recipe = recipe._replace(channels_last=False)  # so dx is laid out as x is
    if ahead.is_tracing_for_cuda(dy):
        kernels.compile_backward(dy, x, w, None, recipe, wanted)
    gradients = iter(torch.ops.tilefold._backward.default(dy, x, w, to_text(recipe, w.shape[2:]), *wanted))
    return tuple(next(gradients) if each else None for each in wanted)


# For a compiled graph's constant weights, and each call of the graph that has a name to `keep` them by.
_kept = WeakIdKeyDictionary()


def _compute(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, text: str, keep: str, scale: Any = None
) -> Tensor:
    recipe, kept = from_text(text), None
    if keep and (kept := _kept.setdefault(w, {}).get(keep)) is None:
        # Inductor's CUDA graphs refuse memory from PyTorch's allocator that outlives a call.
        kept = _kept[w][keep] = Kept(borrows_memory=False)
    y = kernels.forward(x, w, bias, residual, recipe, scale, kept)
    if y is not None:
        return y
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        y = standard.convolve(x, w, bias, residual, recipe, scale)
        return new(y.shape, recipe.channels_last, y.dtype, y.device).copy_(y)


def _compute_backward(dy: Tensor, x: Tensor, w: Tensor, text: str, *wanted: Any) -> list[Tensor]:
    recipe = from_text(text)
    if results := kernels.backward(dy, x, w, None, recipe, wanted):
        return [each for each in results if each is not None]
    values = [each for each in standard.gradients(dy, x, w, recipe.geometry, wanted) if each is not None]
    return list(map(Tensor.copy_, _new_gradients(dy, x, w, text, *wanted), values))


def _new_output(x: Tensor, w: Tensor, bias: Any, residual: Any, text: str, keep: str, scale: Any = None) -> Tensor:
    """Shapes may be symbolic here, so the library cannot be asked."""
    recipe = from_text(text)
    transposed, *per_axis, groups = recipe.geometry
    extents = []
    for extent, kernel, stride, padding, extra, dilation in zip(x.shape[2:], w.shape[2:], *per_axis, strict=True):
        reach = (kernel - 1) * dilation + 1 - sum(padding)
        extents.append((extent - 1) * stride + reach + extra if transposed else (extent - reach) // stride + 1)
    shape = (x.shape[0], w.shape[1] * groups if transposed else w.shape[0], *extents)
    return new(shape, recipe.channels_last, x.dtype, x.device)


def _new_gradients(dy: Tensor, x: Tensor, w: Tensor, text: str, dx: bool, dw: Any, dbias: Any) -> list[Tensor]:
    gradients = [new(x.shape, bool(x.stride(1) == 1), x.dtype, x.device)] if dx else []
    if dw is not None:
        like = torch.empty_like(w, dtype=dw)  # it has w's strides if they are dense
        gradients.append(like if like.stride() == w.stride() else w.new_empty(w.shape, dtype=dw))
    return gradients if dbias is None else [*gradients, dy.new_empty(dy.shape[1], dtype=dbias)]


for _name, _real, _fake in (
    ("_forward", _compute, _new_output),
    ("_forward.scaled", _compute, _new_output),
    ("_backward", _compute_backward, _new_gradients),
):
    library.impl(_name, _real, "CPU")
    library.impl(_name, _real, "CUDA")
    torch.library.register_fake(f"tilefold::{_name}", _fake, lib=library)
# For _compiler/direct.py. Inductor's cache on disk holds these names.
torch.ops.tilefold._forward.direct = _compute
torch.ops.tilefold._backward.direct = _compute_backward
