"""The tensors of one call that are channels-last by tilefold's choice, and how each gets PyTorch's layout back.

In eager mode a relaid tensor would be a new contiguous one. It has no view, so its memory can be replaced in place, and
it keeps its identity, its version and its history. Gradients between relaid tensors have any layout. One is made
channels-first where it reaches a tensor that has been restored, or that was never relaid.
"""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import _C, Tensor
from torch.utils.hooks import unserializable_hook

from .._capture.lazy import tensors_in
from .._ops.routing import PLAIN


@functools.lru_cache(maxsize=4096)
def _are_in_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    least = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride < least or extent == 0:
            return False
        least = stride * extent
    return True


def is_channels_first(x: Any) -> bool:
    """Perhaps with gaps, but also along axes of one element, whose strides sway PyTorch's choice of a layout."""
    try:
        return type(x) in PLAIN and _are_in_order(x.shape, x.stride())
    except RuntimeError:  # it is sparse or nested
        return False


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in reversed(shape[1:]):
        strides.append(strides[-1] * max(extent, 1))
    return tuple(reversed(strides))


@unserializable_hook
def _in_order(gradient: Any) -> Any:
    """An expanded gradient has come as it is from the calls after these."""
    if type(gradient) is not Tensor or gradient.is_sparse or is_channels_first(gradient) or 0 in gradient.stride():
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


def shielded(x: Tensor) -> Tensor:
    """An ordinary tensor, for a call that would give it a channels-last gradient."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(_in_order)
    return x


def shield_inputs(node: Any) -> None:
    """For the hooks that a node of autograd is given after this."""
    node.register_hook(lambda gradients, _: tuple(map(_in_order, gradients)))


def _shield_gradients(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return tuple(each if each is None else shielded(each) for each in gradients) if torch.is_grad_enabled() else None


def mark_exit(y: Tensor) -> Tensor:
    """y is ordinary, and made of relaid tensors. A second derivative leaves those by way of its gradient."""
    if (node := y.grad_fn) is not None:
        node.register_prehook(_shield_gradients)
    return y


def _restore(x: Tensor, is_read: bool, is_lent: bool) -> None:
    if x.stride() != (strides := _dense_strides(x.shape)) or is_lent:
        old, copies = x.data, is_lent or not x.is_contiguous()
        x.data = new = old.clone(memory_format=torch.contiguous_format) if copies else old.as_strided(x.shape, strides)
        # Autograd keeps a call's result as a second tensor, which must go on sharing the memory.
        if (saved := getattr(getattr(x.grad_fn, "_raw_saved_result", None), "data", None)) is not None:
            saved.data = new
    if is_read and x.requires_grad:
        x.register_hook(_in_order)
    mark_exit(x)


def _references(reference: "weakref.ref[Tensor]") -> int:
    """The count of Python's. A weak reference lives on while C++ holds the tensor."""
    if (x := reference()) is None:
        return 0
    x._fix_weakref()
    return sys.getrefcount(x) if x._use_count() > 1 else sys.maxsize


@functools.cache
def references_of_the_unreachable() -> int | None:
    """What `_references` gives for a tensor that only autograd holds. None if it gives the same for others."""
    x = torch.ones(1, device="cpu", requires_grad=True).neg()
    reference, y = weakref.ref(x), x.sin()
    held = _references(reference)
    del x
    unreachable = _references(reference)
    return unreachable if y.requires_grad and unreachable < held else None


class Relaid:
    """It holds no tensor, since most are freed long before the call ends."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_restored = device, False
        self._references: dict[int, weakref.ref[Tensor]] = {}
        self._read: set[int] = set()  # those that a call has taken as they are
        self.lent: set[int] = set()  # those whose memory must stay as it is

    def holds(self, x: Any) -> bool:
        reference = self._references.get(id(x))
        return reference is not None and reference() is x

    def note_read(self, x: Tensor) -> None:
        self._read.add(id(x))

    def lend(self, x: Tensor) -> Tensor:
        """As good as a copy, since x is restored to other memory before anything changes it."""
        self.lent.add(id(x))
        return torch.ops.aten._unsafe_view.default(x, x.shape)

    def add(self, y: Tensor, x: Tensor) -> Tensor:
        """y is what a call has made of x, or x itself."""
        if y is not x:
            key = id(y)
            self._references[key] = weakref.ref(y)
            self._read.discard(key)
            self.lent.discard(key)
            self._read.add(id(x))
        return y

    def restore(self, values: Iterable[Any]) -> None:
        """Those that it holds, also within lists and the like."""
        for x in values:
            if isinstance(x, (list, tuple, dict)):
                self.restore(tensors_in((x,), []))
            elif id(x) in self._references and self.holds(x):
                with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._InferenceMode(False):
                    _restore(x, id(x) in self._read, id(x) in self.lent)
                del self._references[id(x)]
                self.has_restored = True

    def restore_all(self) -> None:
        """But for those that only autograd holds."""
        references, unreachable = list(self._references.values()), references_of_the_unreachable() or 0
        with _C._DisableFuncTorch():
            self.restore([each() for each in references if _references(each) > unreachable])
