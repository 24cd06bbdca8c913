"""Tensors that have a shape and strides, and no memory yet.

Each is of the class `torch.Tensor` itself, so no test of its type can tell it from eager PyTorch's. It becomes an
ordinary tensor, in place, when anything but the record needs its values. The record sees the calls of its own thread.
Other threads and C++ reach the attributes that the tensor has while it waits. Those serve it alone, so to ask for its
`__dict__` settles it. python/native/capture/lazy.hpp has the table of the tensors that wait.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import _core
from .meta import Meta, described

WAY_OUT = "Convert the model with tilefold.torch.convert(model, fuse=False)"
_NO_MEMORY = (
    "tilefold has not computed this tensor yet, and native code has asked for its memory without going through "
    f"PyTorch. {WAY_OUT}"
)
# These read a tensor's memory, or keep something of it, without a call of an operator.
_PAST_THE_DISPATCHER = (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "as_subclass", "requires_grad_"),
    *("__deepcopy__", "__reduce_ex__", "__dlpack__"),
    "_use_count",  # which `torch.utils.swap_tensors` asks first
)
_OURS = (*_PAST_THE_DISPATCHER, "__torch_dispatch__", "dim")
# Python's own way to a tensor's attributes, which settles nothing.
_ATTRIBUTES = vars(Tensor)["__dict__"]
# A model's arguments may contain themselves, and `torch.compile` cannot follow a search that remembers ids.
_MOST_NESTING = 8


def tensors_in(values: Any, found: list[Tensor], depth: int = _MOST_NESTING) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif depth and isinstance(value, (list, tuple)):
            tensors_in(value, found, depth - 1)
        elif depth and isinstance(value, dict):
            tensors_in(value.values(), found, depth - 1)
    return found


def settle(function: Any, tensors: list[Tensor]) -> None:
    """Makes ordinary tensors of those that wait, for a call of `function`."""
    for tensor in tensors:
        if (owner := _core.lazy_owner(tensor)) is not None:  # it may have been settled beside an earlier one
            owner.settle(function, tensors)


def successor(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is what C++ has kept of one that has been settled since."""
    attributes = _ATTRIBUTES.__get__(tensor)
    return attributes["_tilefold_successor"]() if "_tilefold_successor" in attributes else tensor


def guard_attributes() -> None:
    _core.guard_attributes(_ATTRIBUTES, lambda tensor: settle(vars, [tensor]))


def _dispatch(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    settle(function, tensors_in((args, kwargs), []))
    args, kwargs = tree_map_only(Tensor, successor, (args, kwargs or {}))
    return function(*args, **kwargs)


def _with_values(method: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    settle(method, [tensor])
    if method.__name__ == "data_ptr":  # whose stand-in would take the caller for tilefold
        _core.expose(successor(tensor))
    return method(successor(tensor), *args, **kwargs)


_METHODS = [functools.partial(_with_values, getattr(Tensor, name)) for name in _PAST_THE_DISPATCHER]


def _equip(tensor: Tensor, meta: Meta) -> tuple[MethodType, ...]:
    methods = tuple([MethodType(each, tensor) for each in _METHODS])
    # Every norm asks for `dim`, which is quicker so than through the record.
    _ATTRIBUTES.__set__(tensor, dict(zip(_OURS, (*methods, _dispatch, meta.shape.__len__), strict=True)))
    return methods


def blank(meta: Meta) -> tuple[Tensor, tuple[MethodType, ...]]:
    """A new tensor that is to wait, and its methods."""
    tensor = described(meta)
    torch._C._set_storage_access_error_msg(tensor, _NO_MEMORY)
    tensor.__class__ = Tensor
    return tensor, _equip(tensor, meta)


def stand_in(meta: Meta) -> Tensor:
    """An ordinary tensor, whose values must not be read."""
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)


def become(tensor: Tensor, real: Tensor) -> None:
    """The two trade their contents. `real` is left as what C++ may still hold, and leads it to the values."""
    meta = _core.lazy_meta(tensor)
    methods = _equip(real, meta)
    real._tilefold_successor = lambda: tensor
    torch._C._swap_tensor_impl(tensor, real)
    _ATTRIBUTES.__set__(tensor, {name: each for name, each in _ATTRIBUTES.__get__(tensor).items() if name not in _OURS})
    if Tensor._use_count(real) == 1:
        del real._tilefold_successor
        _core.recycle_lazy(real, methods, meta, real.is_inference())


def abandon(tensor: Tensor, error: BaseException) -> None:
    """For a tensor whose record has failed."""
    lost: Callable[[], Tensor] = functools.partial(_refuse, repr(error))
    tensor._tilefold_successor = lost


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"tilefold could not compute this tensor, because of an earlier {reason}")
