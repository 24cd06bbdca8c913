"""Which framework a tensor belongs to. PyTorch and CuPy are imported only once one of their tensors has been seen."""

import functools
import sys
from typing import Any

import numpy as np

from .base import CPU, Framework, Layout, Tensor, View

__all__ = ["CPU", "Framework", "Layout", "Tensor", "View", "framework_of"]


@functools.lru_cache(maxsize=64)
def _framework_of_type(kind: Any) -> Framework | None:
    if issubclass(kind, np.ndarray):
        from .numpy import NUMPY

        return NUMPY
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        from .torch import TORCH

        return TORCH
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        from .cupy import CUPY

        return CUPY
    if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__"):
        from .dlpack import DLPACK

        return DLPACK
    return None


def framework_of(tensor: Tensor, name: str) -> Framework:
    kind: Any = type(tensor)
    framework = _framework_of_type(kind)
    if framework is None:
        raise TypeError(f"{name} is of type {kind.__name__}, but must be a NumPy array or a DLPack tensor")
    return framework
