"""CuPy arrays, with CuPy's memory pool and current stream."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from .base import Framework, Layout, Tensor, View
from .numpy import array_view, output_dtype


class CuPy(Framework):
    name = "CuPy"

    def view(self, tensor: Tensor, name: str, writable: bool = False) -> View:
        return array_view(tensor, tensor.data.ptr, tensor.device.id, name)

    def empty(self, layout: Layout, like: Tensor) -> tuple[int, Any]:
        shape, strides, _, device, _ = layout
        dtype = output_dtype(layout, like)
        address, memory = self.scratch(math.prod(shape) * dtype.itemsize, device)
        with cupy.cuda.Device(device):
            return address, cupy.ndarray(shape, dtype, memory, tuple(step * dtype.itemsize for step in strides))

    def scratch(self, size: int, device: int) -> tuple[int, Any]:
        with cupy.cuda.Device(device):
            memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    @contextmanager
    def on_stream(self, handle: int, tensor: Tensor) -> Iterator[None]:
        with tensor.device, cupy.cuda.ExternalStream(handle):
            yield


CUPY = CuPy()
