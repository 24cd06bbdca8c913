"""Views, copies and casts. Made on a meta tensor, the call itself says which it is, and with what strides."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .... import _core
from ..meta import NODE_TYPES, Meta
from ..operation import Arg, Builder, Operation, Views, named, need, rule

_VIEWS = (
    *("view", "view_as", "permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "squeeze"),
    *("unsqueeze", "unflatten", "expand", "expand_as", "broadcast_to", "narrow", "select", "chunk", "split"),
    *("split_with_sizes", "tensor_split", "unbind", "detach", "__getitem__"),
)
# Where these copy, the elements keep their order.
_VIEWS_OR_COPIES = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "clone", "float", "half", "bfloat16")
_DETACHERS = (*named("detach"), Tensor.data.__get__)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Arg):
        return value
    shape, strides, dtype, _, offset, _ = value.meta
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _is_basic(index: Any) -> bool:
    return all(
        each is None or each is ... or type(each) in (int, slice)
        for each in (index if type(index) is tuple else (index,))
    )


def _translate(function: Any, may_copy: bool, b: Builder, x: Arg, *args: Any, **kwargs: Any) -> Operation | Views:
    need(function is not Tensor.__getitem__ or _is_basic(*args))
    given = _stand_in(x)
    found = function(given, *map(_stand_in, args), **kwargs)
    results = [found] if isinstance(found, Tensor) else found
    if all(torch._C._is_alias_of(each, given) for each in results):
        need(all(each.dtype is x.dtype and each.dim() <= 8 for each in results))
        detaches = function in _DETACHERS
        metas = [
            Meta(each.shape, each.stride(), x.dtype, b.device, each.storage_offset(), detaches) for each in results
        ]
        return Views([None] if found is given else [*metas], None if isinstance(found, Tensor) else type(found))
    need(may_copy and found.dtype in NODE_TYPES)
    node = b.graph.cast(b.graph.reshape(x.node, found.shape), NODE_TYPES[found.dtype])
    if function in (Tensor.clone, torch.clone):
        node = b.graph.apply(_core.Function.copy, [node], NODE_TYPES[found.dtype])
    return b.result(node, found.dtype, found.stride())


_PROPERTIES = [getattr(Tensor, name).__get__ for name in ("data", "mT")]
for _function in (*named(*_VIEWS), *_PROPERTIES):
    rule(_function)(functools.partial(_translate, _function, False))
for _function in named(*_VIEWS_OR_COPIES):
    if callable(_function):  # torch.float is a type
        rule(_function)(functools.partial(_translate, _function, True))


@rule(Tensor.to, Tensor.type_as)
def _to(b: Builder, x: Arg, *args: Any, **kwargs: Any) -> Operation | Views:
    if args and isinstance(args[0], Arg):
        args = args[0].meta.device, args[0].dtype, *args[1:]
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    need(
        device is None
        or device == b.device
        or (device.index is None and torch.empty(0, device=device).device == b.device)
    )
    return _translate(Tensor.to, True, b, x, dtype or x.dtype, memory_format=memory_format or torch.preserve_format)


def _dropout(rank: int | None, b: Builder, x: Arg, p: float, training: bool, inplace: bool) -> Views:
    need(0 <= p <= 1 and (not training or p == 0) and rank in (None, x.rank))
    return Views([None])


for _function, _rank in ((F.dropout, None), (F.dropout1d, 3), (F.dropout2d, 4), (F.dropout3d, 5)):
    rule(_function)(functools.partial(_dropout, _rank))
