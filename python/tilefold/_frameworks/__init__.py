"""Which framework a tensor belongs to. PyTorch and CuPy are imported only once one of their tensors has been seen."""

import functools
import sys
from typing import Any

import numpy as np

from .. import _core
from .base import CPU, Bare, Framework, Layout, Tensor, View

__all__ = ["CPU", "Bare", "Framework", "Layout", "Tensor", "View", "framework_of", "optional_view", "view_beside"]

_ABSENT: Any = (0, None, None)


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


def view_beside(leader: Framework, tensor: Tensor, name: str, writable: bool = False) -> View:
    """The view of a tensor in a call whose input is of the framework `leader`."""
    if type(tensor) is Bare:
        return tensor
    own = framework_of(tensor, name)
    view = own.view(tensor, name, writable)
    if own is not leader and view[1][3] != CPU:  # nothing would order one framework's stream after the other's
        raise TypeError(f"{name} is a {own.name} tensor on CUDA, but must be of the call's framework, {leader.name}")
    return view


def optional_view(leader: Framework, tensor: Tensor, name: str, writable: bool = False) -> View:
    return _ABSENT if tensor is None else view_beside(leader, tensor, name, writable)


_core.adopt_reader(view_beside)
