"""Tensors of any other framework, through DLPack.

DLPack cannot tell a producer that its memory is still in use on our stream, so a CUDA call waits for its own work.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .. import _core
from .base import CPU, Framework, Layout, Tensor, View

_HOST_TYPES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_LEGACY_STREAM = 1  # DLPack's name for the default stream, where 0 is forbidden

_stream: ContextVar[int] = ContextVar("stream", default=0)


def _device_of(tensor: Tensor, name: str) -> int:
    kind, index = tensor.__dlpack_device__()
    if kind not in _HOST_TYPES + _CUDA_TYPES:
        raise ValueError(f"{name} is on DLPack device type {int(kind)}, but must be on the CPU or a CUDA device")
    return CPU if kind in _HOST_TYPES else index


def _home_of(tensor: Tensor) -> Any:
    """The module whose `from_dlpack` makes tensors of this kind, if there is one."""
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__()
    return sys.modules.get(type(tensor).__module__.partition(".")[0])


class DLPack(Framework):
    name = "DLPack"

    def view(self, tensor: Tensor, name: str, writable: bool = False) -> View:
        device = _device_of(tensor, name)
        ordering = {} if device == CPU else {"stream": _stream.get() or _LEGACY_STREAM}
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0), **ordering)
        except TypeError:  # the protocol's way to find a producer from before DLPack 1.0
            capsule = tensor.__dlpack__(**ordering)
        address, shape, strides, dtype, owner = _core.import_capsule(capsule, name, writable)
        return address, (shape, strides, dtype, device, address % 16), owner

    def empty(self, layout: Layout, like: Tensor) -> tuple[int, Any]:
        address, memory = self.scratch(max(_core.byte_range(layout)[1], 1), layout[3])
        return address, memory.export(layout)

    def finish(self, y: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        self.finish_in_place(inputs[0])
        adopt = getattr(_home_of(inputs[0]), "from_dlpack", None)
        return y if adopt is None else adopt(y)

    def finish_in_place(self, out: Tensor) -> Tensor:
        if (device := _device_of(out, "out")) != CPU:
            _core.wait_unless_capturing(device, _stream.get())
        return out

    def stream(self, device: int) -> int:
        return _stream.get()

    @contextmanager
    def on_stream(self, handle: int, tensor: Tensor) -> Iterator[None]:
        if _device_of(tensor, "the tensor") == CPU:
            super().on_stream(handle, tensor)
        token = _stream.set(handle)
        try:
            yield
        finally:
            _stream.reset(token)


DLPACK = DLPack()
