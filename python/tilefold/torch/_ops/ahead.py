"""Compiles CUDA kernels on other threads before they are needed. A failure here only leaves a kernel for later."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._frameworks import Bare
from ..._frameworks.torch import DTYPE_NAMES


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:  # a forked child has none of its parent's threads
    return ThreadPoolExecutor(thread_name_prefix="tilefold")


def _stand_in(tensor: Tensor, device: int) -> Bare:
    """A symbolic size gives the value that it was traced with."""
    shape, strides = (
        tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in each)
        for each in (tensor.shape, tensor.stride())
    )
    return Bare(0, (shape, strides, DTYPE_NAMES[tensor.dtype], device, 0))


def compile_for(plan: Callable[..., Any], device: torch.device, *tensors: Tensor | None) -> None:
    """Compiles what `plan` gives for tensors that are laid out like these."""
    with suppress(Exception):  # the call itself will say why
        planned = plan(*[each if each is None else _stand_in(each, device.index) for each in tensors])
        _pool(os.getpid()).submit(planned.compile)


def is_tracing_for_cuda(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_initialized() and get_proxy_mode())
