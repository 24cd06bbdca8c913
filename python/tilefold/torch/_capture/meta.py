"""All of a tensor but its values, and the strides that PyTorch gives to results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core

Ints = tuple[int, ...]

NODE_TYPES = {
    torch.float32: _core.NodeType.float32,
    torch.float16: _core.NodeType.float16,
    torch.bfloat16: _core.NodeType.bfloat16,
}


class Meta(NamedTuple):
    shape: torch.Size
    strides: Ints
    dtype: torch.dtype
    device: torch.device
    offset: int = 0  # within the memory of the recorded tensor that it is a view of
    is_detached: bool = False  # it shares that memory, but is no view to autograd


def meta_of(tensor: Tensor) -> Meta:
    return Meta(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class _Described(Tensor):
    """It has no memory. An operator on it alone gives another, so PyTorch can be asked about layouts."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, *rest = args
        y = function(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), *rest, **kwargs or {})
        return described(meta_of(y)._replace(device=x.device))


def described(meta: Meta) -> Tensor:
    shape, strides, dtype, device, offset, _ = meta
    return Tensor._make_wrapper_subclass(_Described, shape, strides, offset, None, dtype, torch.strided, device)


def strides_in(order: Sequence[int], shape: Sequence[int]) -> Ints:
    """Those of a dense tensor whose axes lie in this order, innermost first."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> Ints:
    rank = len(shape)
    return strides_in((1, *range(rank - 1, 1, -1), 0) if channels_last else range(rank - 1, -1, -1), shape)


def lies_as(meta: Meta, strides: Ints) -> bool:
    return all(extent == 1 or a == b for extent, a, b in zip(meta.shape, meta.strides, strides, strict=True))


def is_dense(meta: Meta) -> bool:
    return lies_as(meta, strides_in(sorted(range(len(meta.shape)), key=meta.strides.__getitem__), meta.shape))


def suggests_channels_last(meta: Meta) -> bool:
    """What `Tensor::suggest_memory_format` says, which Python cannot ask."""
    shape, strides = meta.shape, meta.strides
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def pointwise_strides(shape: Sequence[int], operands: Sequence[Meta], has_number: bool = False) -> Ints:
    """As TensorIterator lays out a result: like its operands if they agree, else by the first that orders two axes."""
    rank = len(shape)
    if not has_number and all(each.shape == shape for each in operands):
        for strides in (dense_strides(shape), dense_strides(shape, rank == 4)):
            if all(lies_as(each, strides) for each in operands):
                return strides
        if is_dense(operands[0]) and all(each.strides == operands[0].strides for each in operands):
            return operands[0].strides
    steps = []
    for each in operands:
        own = zip(each.shape, each.strides, shape[rank - len(each.shape) :], strict=True)
        steps.append([0] * (rank - len(each.shape)) + [stride if n == whole else 0 for n, stride, whole in own])

    def lies_outside(a: int, b: int) -> bool | None:
        for step in steps:
            if step[a] and step[b] and (step[a] != step[b] or shape[a] > shape[b]):
                return step[a] >= step[b]
        return None

    order = list(range(rank - 1, -1, -1))
    for moving in range(1, rank):
        for before in range(moving - 1, -1, -1):
            outside = lies_outside(order[before], order[moving])
            if outside:
                order[before], order[moving], moving = order[moving], order[before], before
            elif outside is not None:
                break
    return strides_in(order, shape)
