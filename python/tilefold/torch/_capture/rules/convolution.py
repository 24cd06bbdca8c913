"""The six convolutions of torch.nn.functional."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...._options import make_options
from ..._ops.recipe import Geometry, explicit
from ..meta import NODE_TYPES, Meta, dense_strides, lies_as, suggests_channels_last
from ..operation import Arg, Builder, Operation, need, node_of, rule

# Past this many taps or phases, only the reference loops may be left.
_MOST_TAPS = 65536


class _Described(Tensor):
    """A tensor with no memory, for questions about layouts."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def _as_2d(meta: Meta) -> Meta:
    (first, second, length), (outer, inner, step) = meta.shape, meta.strides
    return meta._replace(shape=torch.Size((first, second, 1, length)), strides=(outer, inner, length * step, step))


def _is_channels_last(geometry: Geometry, x: Meta, w: Meta, dtype: torch.dtype) -> bool:
    """It depends on the kernel that PyTorch would pick. It runs 1D as 2D, on a contiguous input."""
    transposed, stride, padding, extra, dilation, groups = geometry
    if len(x.shape) == 3:
        x = x if lies_as(x, dense_strides(x.shape)) else x._replace(strides=dense_strides(x.shape))
        x, w, stride, padding, extra, dilation = (
            _as_2d(x),
            _as_2d(w),
            (1, *stride),
            ((0, 0), *padding),
            (0, *extra),
            (1, *dilation),
        )
    if not (suggests_channels_last(x) or suggests_channels_last(w)):
        return False
    need(all(begin == end for begin, end in padding))
    tensors = [
        Tensor._make_wrapper_subclass(_Described, each.shape, each.strides, dtype=dtype, device=each.device)
        for each in (x, w)
    ]
    sides = [begin for begin, _ in padding]
    backend = torch._C._select_conv_backend(*tensors, None, stride, sides, dilation, transposed, extra, groups)
    return bool(torch._C._conv_determine_backend_memory_format(*tensors, backend) != torch.contiguous_format)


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
    need(max(math.prod(w.shape[2:]), math.prod(geometry.stride)) <= _MOST_TAPS)
    options = make_options(**geometry._asdict(), precision="tf32" if b.tf32 and dtype is torch.float32 else None)
    batch = x.meta
    if x.rank < w.rank:
        batch = batch._replace(shape=torch.Size((1, *x.shape)), strides=(x.shape[0] * batch.strides[0], *batch.strides))
    node = b.graph.convolve(options, b.graph.reshape(x.node, batch.shape), w.node, node_of(bias), NODE_TYPES[dtype])
    shape = b.graph.shape(node)
    strides = dense_strides(shape, _is_channels_last(geometry, batch, w.meta, dtype))[-x.rank :]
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
