"""NumPy arrays. They are read directly, since DLPack carries no ml_dtypes bfloat16."""

import functools
import math
from typing import Any

import numpy as np

from .base import CPU, Framework, Layout, Tensor, View

_CACHE_LINE = 64  # NumPy aligns to 16 bytes only, and a vector stored across two lines costs two stores


@functools.lru_cache(maxsize=32)
def _name_of(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def array_view(array: Tensor, address: int, device: int, name: str) -> View:
    """For any array with NumPy's dtypes and its strides in bytes."""
    size = array.itemsize or 1
    if any(step % size and extent > 1 for step, extent in zip(array.strides, array.shape, strict=True)):
        raise ValueError(f"{name} has strides of {array.strides} bytes, but they must be multiples of {size}")
    strides = tuple([step // size for step in array.strides])
    return address, (array.shape, strides, _name_of(array.dtype), device, address % 16), array


def output_dtype(layout: Layout, like: Tensor) -> Any:
    """NumPy cannot find bfloat16 by its name, but such an output has its input's type."""
    return like.dtype if _name_of(like.dtype) == layout[2] else np.dtype(layout[2])


class NumPy(Framework):
    name = "NumPy"

    def view(self, tensor: Tensor, name: str, writable: bool = False) -> View:
        if writable and not tensor.flags.writeable:
            raise ValueError(f"{name} is read-only, but must be writable")
        return array_view(tensor, tensor.ctypes.data, CPU, name)

    def empty(self, layout: Layout, like: Tensor) -> tuple[int, Any]:
        dtype = output_dtype(layout, like)
        shape, strides, size = layout[0], layout[1], dtype.itemsize
        memory = np.empty(math.prod(shape) * size + _CACHE_LINE, np.uint8)
        address = memory.ctypes.data
        offset = -address % _CACHE_LINE
        return address + offset, np.ndarray(shape, dtype, memory.data, offset, [step * size for step in strides])


NUMPY = NumPy()
