"""Padding, concatenation, repetition, resizing, pooling and pixel shuffles."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .... import _core
from ..._ops.recipe import spread
from ..meta import NODE_TYPES, Meta, dense_strides, is_dense, suggests_channels_last
from ..operation import Arg, Builder, Operation, Views, named, need, rule

Edge = _core.Edge


def _are_ints(values: Any) -> bool:
    return all(type(each) is int for each in values)


def _sample_pad(x: Tensor, mode: str, axes: int) -> Tensor:
    return F.pad(x, (1, 1) * axes, mode)


@rule(F.pad, torch._C._nn.pad)
def _pad(b: Builder, x: Arg, pad: Any, mode: str = "constant", value: Any = None) -> Operation:
    need(
        len(pad) % 2 == 0 and 0 < len(pad) <= 2 * x.rank and _are_ints(pad) and type(value) in (int, float, type(None))
    )
    need(mode == "constant" or (not value and min(pad) >= 0))
    need(not value or not math.isfinite(value) or abs(value) <= torch.finfo(x.dtype).max)
    dtype, channels_last = b.ask(_sample_pad, x, mode, len(pad) // 2)
    node = x.node
    for i in range(len(pad) // 2):
        axis, before, after = x.rank - 1 - i, pad[2 * i], pad[2 * i + 1]
        need(mode != "circular" or max(before, after) <= x.shape[axis])
        need(x.shape[axis] + min(before, 0) + min(after, 0) > 0)
        node = b.graph.pad(node, axis, before, after, getattr(Edge, mode), value or 0)
    if mode != "constant" or max(pad) > 0:
        return b.result(node, dtype, channels_last)
    # PyTorch then clones a slice, which keeps the order of its strides.
    part = torch.empty_strided(b.graph.shape(node), x.meta.strides, device="meta")
    return b.result(node, dtype, part.clone().stride())


def _joined(b: Builder, parts: Any, nodes: list[int], axis: int, channels_last: bool) -> Operation:
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in parts))
    need(not b.autocast or all(each.dtype in (dtype, b.autocast) for each in parts))
    return b.result(b.graph.concat(nodes, axis), dtype, channels_last)


@rule(*named("cat", "concat", "concatenate"))
def _concatenate(b: Builder, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Operation:
    at = tensors[0].axis(dim if axis is None else axis)
    channels_last = all(suggests_channels_last(each.meta) for each in tensors)
    need(len({(each.shape[:at], each.shape[at + 1 :]) for each in tensors}) == 1)
    return _joined(b, tensors, [each.node for each in tensors if each.shape[at]], at, channels_last)


@rule(torch.stack)
def _stack(b: Builder, tensors: Any, dim: int = 0) -> Operation:
    parts = [torch.empty_strided(each.shape, each.meta.strides, device="meta").unsqueeze(dim) for each in tensors]
    need(all(each.shape == tensors[0].shape for each in tensors))
    metas = [
        each.meta._replace(shape=part.shape, strides=part.stride()) for each, part in zip(tensors, parts, strict=True)
    ]
    # The layout would depend on which of its two ways PyTorch takes.
    need(not any(map(suggests_channels_last, (*metas, *(each.meta for each in tensors)))))
    return _joined(
        b, tensors, [b.graph.reshape(each.node, parts[0].shape) for each in tensors], dim % parts[0].dim(), False
    )


@rule(Tensor.repeat)
def _repeat(b: Builder, x: Arg, *counts: Any) -> Operation | Views:
    counts = tuple(counts[0]) if len(counts) == 1 and isinstance(counts[0], (list, tuple)) else counts
    need(len(counts) >= x.rank and _are_ints(counts))
    shape = (1,) * (len(counts) - x.rank) + x.shape
    if min(counts) == 0:  # as a causal layer with one tap pads
        whole = torch.Size(map(int.__mul__, shape, counts))
        return Views([Meta(whole, dense_strides([n or 1 for n in whole]), x.dtype, b.device)])
    node = b.graph.reshape(x.node, shape)
    for axis, count in enumerate(counts):
        node = b.graph.remap(node, axis, shape[axis] * count, (1, 0, 1), Edge.circular)
    return b.result(node, x.dtype)


@rule(*named("repeat_interleave"))
def _repeat_each(b: Builder, x: Arg, repeats: int, dim: int, *, output_size: int | None = None) -> Operation:
    axis = x.axis(dim)
    need(type(repeats) is int and output_size in (None, x.shape[axis] * repeats))
    return b.result(b.graph.remap(x.node, axis, x.shape[axis] * repeats, (1, 0, repeats), Edge.replicate), x.dtype)


@rule(*named("flip"))
def _flip(b: Builder, x: Arg, dims: Any) -> Operation:
    axes, node = [x.axis(dim) for dim in dims], x.node
    need(len(set(axes)) == len(axes) and is_dense(x.meta))
    for axis in axes:
        node = b.graph.remap(node, axis, x.shape[axis], (-1, x.shape[axis] - 1, 1), Edge.replicate)
    return b.result(node, x.dtype, x.meta.strides)


def _sample_resize(x: Tensor, mode: str) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode=mode)


def _nearest_factor(given: int, extent: int, scale: Any, shift: float) -> int:
    """PyTorch finds each source in float32. That must come out as the whole factor says."""
    factor = extent // given
    need(extent == given * factor and scale in (None, factor))
    if factor & (factor - 1) or extent >= 2**22:
        positions = np.arange(extent)
        sources = np.floor((positions.astype(np.float32) + np.float32(shift)) * np.float32(1 / factor))
        need(np.array_equal(sources, positions // factor))
    return factor


def _linear_line(given: int, extent: int, scale: Any, align_corners: bool) -> tuple[int, int, int]:
    if align_corners:
        step = Fraction(given - 1, max(extent - 1, 1))
        return step.numerator, 0, step.denominator
    need(scale is None or scale == 1 or given != extent)  # where the size stays, some kernels ignore the scale
    step = 1 / Fraction(scale) if scale else Fraction(given, extent)
    need(step.denominator < 2**22)
    return 2 * step.numerator, step.numerator - step.denominator, 2 * step.denominator


@rule(F.interpolate)
def _interpolate(
    b: Builder,
    x: Arg,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Operation:
    given = x.shape[2:]
    need((size is None) != (scale_factor is None) and not antialias and not (size and recompute_scale_factor))
    need(all(not isinstance(each, (list, tuple)) or len(each) == len(given) for each in (size, scale_factor)))
    scales = spread(scale_factor, "scale_factor", len(given))
    extents = (
        spread(size, "size", len(given)) if size else [math.floor(n * s) for n, s in zip(given, scales, strict=True)]
    )
    need(_are_ints(extents))
    axes = list(zip(given, extents, [None] * len(given) if recompute_scale_factor else scales, strict=True))
    dtype, channels_last = b.ask(_sample_resize, x, mode)
    if mode.endswith("linear"):
        lines = [_linear_line(*axis, bool(align_corners)) for axis in axes]
        node = b.graph.interpolate(x.node, extents, lines, NODE_TYPES[dtype])
        return b.result(node, dtype, channels_last, starts=True)
    need(mode.startswith("nearest") and align_corners is None)
    node = x.node
    for axis, (n, extent, scale) in enumerate(axes, 2):
        factor = _nearest_factor(n, extent, scale, 0.5 if mode == "nearest-exact" else 0)
        node = b.graph.remap(node, axis, extent, (1, 0, factor), Edge.replicate)
    return b.result(node, dtype, channels_last, starts=True)


def _sample_pool(x: Tensor, function: Any) -> Tensor:
    return function(x, 1)


def _sample_pool_of_a_row(x: Tensor, function: Any) -> Tensor:
    return function(x[:, :, 0], 1)


def _as_a_row(x: Arg) -> Arg:
    """PyTorch may pool one axis as a picture of one row, which can be channels-last."""
    row = torch.empty_strided(x.shape, x.meta.strides, device="meta").unsqueeze(2)
    return Arg(x.meta._replace(shape=row.shape, strides=row.stride()), x.node, x.index)


def _pool(function: Any, rank: int, b: Builder, x: Arg, window: tuple[Any, ...], average: bool) -> Operation:
    need(x.rank == rank + 2)
    kernel, stride, padding, dilation, ceil_mode = window
    sizes = [spread(each, "a window", rank) for each in (kernel, stride or kernel, padding, dilation)]
    need(all(map(_are_ints, sizes)) and (rank < 3 or all(map(int.__le__, sizes[0], x.shape[2:]))))
    for n, k, s, p, d in zip(x.shape[2:], *sizes, strict=True):
        need(not ceil_mode or (n + 2 * p - d * (k - 1) - 1) % s == 0)
    sample, asked = (_sample_pool_of_a_row, _as_a_row(x)) if rank == 1 else (_sample_pool, x)
    dtype, channels_last = b.ask(sample, asked, function)
    return b.result(
        b.graph.pool(x.node, sizes[0], sizes[1], sizes[2], sizes[3], average, NODE_TYPES[dtype]), dtype, channels_last
    )


def _max_pool(
    function: Any,
    rank: int,
    b: Builder,
    x: Arg,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    need(not return_indices)
    return _pool(function, rank, b, x, (kernel_size, stride, padding, dilation, ceil_mode), False)


def _average_pool(
    function: Any,
    rank: int,
    b: Builder,
    x: Arg,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Operation:
    need(divisor_override is None and (count_include_pad or not any(spread(padding, "padding", rank))))
    return _pool(function, rank, b, x, (kernel_size, stride, padding, 1, ceil_mode), True)


for _rank in (1, 2, 3):
    for _name, _translate in ((f"max_pool{_rank}d", _max_pool), (f"avg_pool{_rank}d", _average_pool)):
        rule(getattr(F, _name))(functools.partial(_translate, getattr(F, _name), _rank))


def _shuffled(
    b: Builder, x: Arg, split: tuple[int, ...], order: tuple[int, ...], shape: tuple[int, ...], channels_last: bool
) -> Operation:
    need(math.prod(split) == math.prod(x.shape))
    strides = dense_strides(split)
    node = b.graph.view(x.node, dense_strides(x.shape), [split[i] for i in order], [strides[i] for i in order], 0)
    return b.result(b.graph.reshape(node, shape), x.dtype, channels_last)


def _sample_shuffle(x: Tensor, function: Any) -> Tensor:
    return function(torch.cat([x, x], 2) if function is torch.pixel_unshuffle else x, 2)


@rule(torch.pixel_shuffle)
def _pixel_shuffle(b: Builder, x: Arg, upscale_factor: int) -> Operation:
    (n, c, h, w), s = x.shape, upscale_factor
    need(s > 1)
    _, channels_last = b.ask(_sample_shuffle, x, torch.pixel_shuffle)
    return _shuffled(b, x, (n, c // s**2, s, s, h, w), (0, 1, 4, 2, 5, 3), (n, c // s**2, h * s, w * s), channels_last)


@rule(torch.pixel_unshuffle)
def _pixel_unshuffle(b: Builder, x: Arg, downscale_factor: int) -> Operation:
    (n, c, h, w), s = x.shape, downscale_factor
    need(s > 1)
    _, channels_last = b.ask(_sample_shuffle, x, torch.pixel_unshuffle)
    return _shuffled(
        b, x, (n, c, h // s, s, w // s, s), (0, 1, 3, 5, 2, 4), (n, c * s**2, h // s, w // s), channels_last
    )
