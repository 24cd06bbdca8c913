"""What a call needs of the tensors' framework: their memory, its allocator, its stream and its threads."""

import abc
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from .. import _core

Tensor = Any
# Shape, strides in elements, the name of the element type, the device, and the address modulo 16: all that a plan
# depends on.
Layout = tuple[tuple[int, ...], tuple[int, ...], str, int, int]
# The address, the layout, and an object that keeps the memory alive.
View = tuple[int, Layout, Any]

CPU = -1  # other devices are CUDA ordinals


class Bare(NamedTuple):
    """A view that stands for a tensor: memory of our own, or only a layout to plan for."""

    address: int
    layout: Layout
    owner: Any = None


class Framework(abc.ABC):
    """The defaults serve a framework that has no allocator, streams or threads to lend."""

    name: str
    openmp = False  # whether `threads` are those of the OpenMP runtime, and not of tilefold's pool

    @abc.abstractmethod
    def view(self, tensor: Tensor, name: str, writable: bool = False) -> View: ...

    @abc.abstractmethod
    def empty(self, layout: Layout, like: Tensor) -> tuple[int, Any]:
        """The address of a new output, aligned to 16 bytes, and the output as `finish` wants it."""

    def scratch(self, size: int, device: int) -> tuple[int, Any]:
        """The address and the owner of bytes that may be dropped as soon as the work on them is enqueued."""
        memory = _core.Memory(device, size)
        return memory.address, memory

    def finish(self, y: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        """The result of a call that has enqueued its work on a new output. `inputs` begin with x and may be None."""
        return y

    def finish_in_place(self, out: Tensor) -> Tensor:
        """The result of a call that has enqueued its work on an output that the caller gave."""
        return out

    def check_in_place(self, tensors: tuple[Tensor, ...]) -> None:
        """Raises if a call on these tensors may not write to an output that the caller gave."""
        return

    def expose(self, tensors: tuple[Tensor, ...]) -> None:
        """Before a call that reads these tensors' layouts behind the framework's back."""
        return

    def threads(self) -> int:
        return _core.pool_threads()

    def stream(self, device: int) -> int:
        """The handle of the current stream."""
        return 0

    def on_stream(self, handle: int, tensor: Tensor) -> AbstractContextManager[Any]:
        """Makes a stream of the tensor's device the current one."""
        raise ValueError(f"stream is {handle}, but must be None for tensors on the CPU")
