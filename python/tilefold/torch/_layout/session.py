"""One training call of a converted model."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.utils._device import DeviceContext

from .._capture.lazy import tensors_in
from .._capture.mode import active
from .._ops.routing import PLAIN, function_modes, is_direct
from . import unseen
from .mode import Relayer, current, is_unwatched
from .relaid import references_of_the_unreachable

# On the CPU, PyTorch's channels-last norms lose accuracy at a large mean.
DEVICES = {"cuda"}


def _device_to_relay(args: Any, kwargs: Any) -> torch.device | None:
    """A subclass among the inputs expects to see PyTorch's calls, as does another mode."""
    if current.mode is not None or active.recorder is not None or not (is_unwatched() and is_direct()):
        return None
    if get_eval_frame_callback() or not torch._C._is_torch_function_enabled() or function_modes() - {DeviceContext}:
        return None
    tensors = tensors_in((args, kwargs), [])
    if any(type(each) not in PLAIN for each in tensors):
        return None
    device = next((each.device for each in tensors if each.device.type in DEVICES), None)
    if device is None:
        return None
    unseen.follow()
    return None if unseen.has_extension() or references_of_the_unreachable() is None else device


def call(method: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    """Whatever is still held when the call ends, also by an exception, has PyTorch's layout."""
    if (device := _device_to_relay(args, kwargs)) is None:
        return method(module, *args, **kwargs)
    mode = Relayer(device)
    try:
        mode.begin()
        return method(module, *args, **kwargs)
    finally:
        mode.end()


def end() -> None:
    if current.mode is not None:
        current.mode.end()
