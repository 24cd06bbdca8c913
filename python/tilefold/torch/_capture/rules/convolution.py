"""The six convolutions of torch.nn.functional."""

import functools
from typing import Any

import torch

from .... import _core
from ...._frameworks import CPU, Bare
from ...._frameworks.torch import DTYPE_NAMES, TORCH
from ...._options import make_options
from ..._ops.outrun import is_outrun
from ..._ops.recipe import Geometry, explicit
from ..._ops.standard import picks_channels_last
from ..meta import NODE_TYPES, dense_strides, described
from ..operation import Arg, Builder, Operation, need, node_of, rule


@functools.lru_cache(maxsize=4096)
def _has_a_kernel(geometry: Geometry, w: torch.Size, dtype: torch.dtype, device: int) -> bool:
    """PyTorch is faster than the reference loops. The plan is for a least input, so that a new size costs none."""
    axes = zip(w[2:], geometry.dilation, geometry.padding, strict=True)
    x = 1, w[0] if geometry.transposed else w[1] * geometry.groups, *(k * d + sum(pair) for k, d, pair in axes)
    bare = [Bare(0, (shape, dense_strides(shape, shape is x), DTYPE_NAMES[dtype], device, 0)) for shape in (x, w)]
    plan = _core.plan(make_options(**geometry._asdict()), TORCH, bare[0], bare[1], None, None, None, True)
    return plan is not None and plan.algorithm != "reference"


def _convolve(rank: int, b: Builder, x: Arg, w: Arg, bias: Arg | None, geometry: Geometry) -> Operation:
    dtype = b.autocast or x.dtype
    need(
        w.rank == rank + 2
        and x.rank in (rank + 1, w.rank)
        and (b.autocast or all(each.dtype is dtype for each in b.args))
    )
    padding = geometry.padding
    need(
        not geometry.transposed if isinstance(padding, str) else type(padding) is int or {*map(type, padding)} == {int}
    )
    geometry = explicit(geometry, w.shape[2:])
    need(padding != "same" or set(geometry.stride) == {1})
    precision = "tf32" if b.tf32 and dtype is torch.float32 else "fp8" if b.fp8 and dtype.itemsize == 2 else None
    options = make_options(**geometry._asdict(), precision=precision)
    batch = x.meta
    if x.rank < w.rank:
        batch = batch._replace(shape=torch.Size((1, *x.shape)), strides=(x.shape[0] * batch.strides[0], *batch.strides))
    node = b.graph.convolve(options, b.graph.reshape(x.node, batch.shape), w.node, node_of(bias), NODE_TYPES[dtype])
    shape = b.graph.shape(node)
    need(_has_a_kernel(geometry, w.shape, dtype, CPU if b.device.index is None else b.device.index))
    need(not is_outrun(b.device, dtype, w.shape, geometry.stride, geometry.groups))
    metas = batch._replace(dtype=dtype), w.meta._replace(dtype=dtype)
    strides = dense_strides(shape, picks_channels_last(geometry, *map(described, metas)))[-x.rank :]
    weights = (w.index,) if bias is None else (w.index, bias.index)
    return b.result(
        b.graph.reshape(node, shape[-x.rank :]), dtype, strides, weights=weights, convolves=True, starts=True
    )


def _plain(
    rank: int,
    b: Builder,
    input: Arg,
    weight: Arg,
    bias: Arg | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operation:
    return _convolve(rank, b, input, weight, bias, Geometry(False, stride, padding, 0, dilation, groups))


def _transposed(
    rank: int,
    b: Builder,
    input: Arg,
    weight: Arg,
    bias: Arg | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Operation:
    return _convolve(rank, b, input, weight, bias, Geometry(True, stride, padding, output_padding, dilation, groups))


for _rank in (1, 2, 3):
    rule(getattr(torch, f"conv{_rank}d"))(functools.partial(_plain, _rank))
    rule(getattr(torch, f"conv_transpose{_rank}d"))(functools.partial(_transposed, _rank))
