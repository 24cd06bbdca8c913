"""Ties packed weights to the tensors that they were made of.

The library notices a new address and a change to most of the values. This adds what only PyTorch knows: its count of
the changes made in place, and whether an address still belongs to the same storage.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _core


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version  # one made in inference mode has no count


def _nothing() -> None:
    return None


class Kept:
    """The packed copies go with the weights' memory, as when a model is offloaded, or with this object."""

    def __init__(self, borrows_memory: bool = True) -> None:
        self.packed = _core.PackedWeights(borrows_memory)
        # Of the storages, since torch.utils.swap_tensors refuses a tensor that has a weak reference.
        self._w: Callable[[], Any] = _nothing
        self._bias: Callable[[], Any] = _nothing

    def version(self, w: Tensor, bias: Tensor | None) -> int:
        """For the native call that is about to use these tensors."""
        storage, of_bias = w.untyped_storage(), bias if bias is None else bias.untyped_storage()
        if storage is not self._w() or of_bias is not self._bias():
            self.release()
            packed = self.packed
            self._w = weakref.ref(storage, lambda _: packed.release())
            self._bias = _nothing if of_bias is None else weakref.ref(of_bias)
        return id(w) + version_of(w) + (0 if bias is None else id(bias) + version_of(bias))

    def release(self) -> None:
        """What a CUDA graph has captured stays for as long as the weights, which the graph reads too."""
        if self.packed.release() and (storage := self._w()) is not None:
            weakref.finalize(storage, self.packed.release).atexit = False

    __del__ = release
