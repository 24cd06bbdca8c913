"""Who serves a call: the kernels at once, a registered operator, or PyTorch."""

import enum
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ... import _core

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # float64 has only the reference loops
PLAIN = (Tensor, torch.nn.Parameter)
_TRACED = (*PLAIN, FakeTensor, FunctionalTensor)


class Route(enum.Enum):
    DIRECT = enum.auto()  # around the dispatcher, which would cost more than the call
    PAST_DEVICE_CONTEXT = enum.auto()  # the same, under `torch.device(...)` or a Bystander
    UNDER_SUBCLASS = enum.auto()  # the same, once the input's `__torch_function__` has passed the call on
    TRACED = enum.auto()  # through a registered operator, which a tracer or a compiler records
    PYTORCH = enum.auto()


DIRECT, PYTORCH = Route.DIRECT, Route.PYTORCH  # an enum is slow to give its members


class Bystander(TorchFunctionMode):
    """A mode of tilefold's that has no need to see a convolution."""


def function_modes() -> set[type]:
    """The classes of the modes that are at work, but for bystanders."""
    return {type(mode) for mode in _get_current_function_mode_stack() if not isinstance(mode, Bystander)}


def is_transforming() -> bool:
    """Whether forward-mode autograd or a transform of `torch.func` is at work."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def route(x: Any, w: Any, bias: Any) -> Route:
    """Whatever watches or changes PyTorch's calls must see PyTorch's own convolution, unless it only traces."""
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return Route.TRACED if is_traced(x, w, bias) and x.dtype in DTYPES else PYTORCH
    if type(w) not in PLAIN or not (bias is None or type(bias) in PLAIN) or is_transforming():
        return PYTORCH
    if type(x) not in PLAIN and getattr(type(x), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
        return PYTORCH  # it has no memory of its own
    if _len_torch_function_stack():
        modes = function_modes()
        if type(x) in PLAIN and modes <= {DeviceContext}:
            return Route.PAST_DEVICE_CONTEXT if x.dtype in DTYPES else PYTORCH
        if modes:
            return PYTORCH
    if type(x) in PLAIN:
        return DIRECT if x.dtype in DTYPES else PYTORCH
    return Route.UNDER_SUBCLASS if hasattr(x.__torch_function__, "__func__") else PYTORCH


def is_traced(*tensors: Any) -> bool:
    """Whether a tracer or a compiler is recording ordinary tensors, to run them on this library later."""
    if not is_compiling():
        modes = _get_current_dispatch_mode_stack()
        if not (modes or _is_tracing()) or not all(mode.is_infra_mode() for mode in modes):
            return False
    if is_transforming() or torch.onnx.is_in_onnx_export():
        return False
    return all(each is None or type(each) in _TRACED for each in tensors)


def is_direct(*tensors: Any) -> bool:
    """Whether these tensors' memory holds their values, and nothing expects to see each operator."""
    watched = is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or is_transforming()
    return not watched and _core.are_plain(*tensors)
