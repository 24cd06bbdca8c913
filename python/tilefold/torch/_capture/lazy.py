"""Tensors that have a shape and strides, and no memory yet."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .meta import Meta

NO_MEMORY = (
    "tilefold has not computed this tensor yet, and native code has asked for its memory without going through "
    "PyTorch. Convert the model with tilefold.torch.convert(model, fuse=False)"
)


class Owner(Protocol):
    def settle(self, tensors: list["Lazy"]) -> None:
        """Makes these ordinary tensors."""


class Lost:
    """The owner of tensors whose record has failed."""

    def __init__(self, error: BaseException) -> None:
        self.reason = repr(error)

    def settle(self, tensors: list["Lazy"]) -> None:
        raise RuntimeError(f"tilefold could not compute this tensor, because of an earlier {self.reason}")


class Forward:
    """The owner of what is left of a settled tensor."""

    def __init__(self, real: Tensor) -> None:
        self.real = real

    def settle(self, tensors: list["Lazy"]) -> None:
        pass


class Cell:
    """The memory that a recorded tensor and its views would share.

    `value` is the step of the record that gives its contents. Once that has run, they lie in `stored` as the graph
    liked them best.
    """

    __slots__ = ("meta", "owner", "stored", "value")

    def __init__(self, meta: Meta, value: int, owner: Owner) -> None:
        self.meta, self.owner = meta, owner
        self.value: int | None = value
        self.stored: Tensor | None = None


class Lazy(Tensor):
    """It becomes an ordinary tensor, in place, when anything but the record needs its values.

    The record sees calls on its own thread first. These two hooks serve other threads, and calls from C++.
    """

    _cell: Cell
    _meta: Meta

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        settle_within((args, kwargs))
        args, kwargs = tree_map_only(Lazy, _real, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__

    # What models ask most, without a visit to the record.
    shape = property(lambda self: self._meta.shape)
    dtype = property(lambda self: self._meta.dtype)
    device = property(lambda self: self._meta.device)
    ndim = property(lambda self: len(self._meta.shape))

    def dim(self) -> int:
        return len(self._meta.shape)

    def as_subclass(self, cls: type) -> Tensor:
        """PyTorch's own asks neither a mode nor `__torch_function__`."""
        settle_within([self])
        return Tensor.as_subclass(self, cls)


def stand_in(meta: Meta) -> Tensor:
    """An ordinary tensor, whose values must not be read."""
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)


def become(tensor: Lazy, real: Tensor) -> None:
    """The two trade their contents. `real` is left as what C++ may still hold, and leads it to the values."""
    meta = tensor._meta
    del tensor._cell, tensor._meta
    torch._C._swap_tensor_impl(tensor, real)
    tensor.__class__, real.__class__ = Tensor, Lazy
    real._meta, real._cell = meta, Cell(meta, 0, Forward(tensor))


def _real(tensor: Lazy) -> Tensor:
    owner: Any = tensor._cell.owner
    return owner.real


def tensors_in(values: Any, found: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            tensors_in(value, found)
        elif isinstance(value, dict):
            tensors_in(value.values(), found)
    return found


def settle_within(values: Any) -> None:
    for tensor in tensors_in(values, []):
        if type(tensor) is Lazy:  # it may have been settled beside an earlier one
            tensor._cell.owner.settle([tensor])
