"""Compiles a model's CUDA kernels in parallel, on its first call with a cold cache.

A kernel depends on its layer's input, which is known only once the layers before it have run. So when one layer finds
that it had to compile, the model that is calling it is rehearsed: a copy without hooks runs on meta tensors, and each
converted layer of the copy hands its plan to a thread. The model is found on the call stack, so it needs no hook, and
a warm cache pays nothing. Whatever goes wrong in a rehearsal only leaves layers to compile one after the other.
"""

import copy
import inspect
import random
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _core
from .._call import Weights, plan_for, prepare
from .._frameworks import CPU, Layout
from .._frameworks.torch import DTYPE_NAMES, TORCH
from ._geometry import Geometry, options_for
from ._operator import precision_for

_COMPILED_SECONDS = 0.08  # between loading a kernel from the cache and compiling it

_current: ContextVar["Rehearsal | None"] = ContextVar("rehearsal", default=None)
_rehearsed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
current = _current.get


def device_type(x: Tensor) -> str:
    """In a rehearsal, that of the device which x stands for."""
    rehearsal = current() if x.is_meta else None
    return (rehearsal or x).device.type


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


class Rehearsal:
    def __init__(self, device: torch.device, pool: ThreadPoolExecutor) -> None:
        self.device, self._pool = device, pool
        self._index = CPU if device.type == "cpu" else device.index

    def _layout(self, tensor: Tensor) -> Layout:
        misalignment = tensor.storage_offset() * tensor.itemsize % 16
        return tensor.shape, tensor.stride(), DTYPE_NAMES[tensor.dtype], self._index, misalignment

    def convolve(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        activation: Any,
        last: bool | None,
        frozen: bool,
    ) -> Tensor:
        options = options_for(geometry, activation, precision_for(x.dtype, self._index != CPU))
        threads = TORCH.threads() if self._index == CPU else 0
        bias_layout = None if bias is None else self._layout(bias)
        plan = plan_for(
            TORCH,
            threads,
            options,
            self._layout(x),
            self._layout(w),
            bias_layout,
            None,
            None,
            last,
            not frozen,
            (None, None),
        )
        self._pool.submit(plan.native.compile)
        return torch.empty_strided(plan.output[0], plan.output[1], dtype=x.dtype, device="meta")


def _stand_in(tensor: Tensor) -> Tensor:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta


class _CopyingToMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _stand_in(args[0]) if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def _understudy(model: nn.Module, args: Any, kwargs: Any) -> Any:
    memo: dict[int, Any] = {id(parameter): _stand_in(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            memo[id(hooks)] = OrderedDict()
    with _CopyingToMeta():
        return copy.deepcopy((model, args, kwargs), memo)


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def rehearse(model: nn.Module, args: Any, kwargs: Any, device: torch.device) -> None:
    """Compiles the kernels that `model(*args, **kwargs)` would need, as far as meta tensors can tell."""
    with ThreadPoolExecutor() as pool:
        token = _current.set(Rehearsal(device, pool))
        try:
            with suppress(Exception), _keeping_random_state(device), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model, args, kwargs = _understudy(model, args, kwargs)
                model.forward(*args, **kwargs)
        finally:
            _current.reset(token)


def _calls_in_progress() -> list[tuple[nn.Module, Any, Any]]:
    """The modules that this thread is inside of, with their arguments, from the outermost."""
    calls = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            with suppress(KeyError):
                calls.append((frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]))
        frame = frame.f_back
    return calls[::-1]


def rehearse_caller(device: torch.device) -> None:
    """If a model's rehearsal stopped short of this layer, the turn passes to the next module inside it."""
    if has_global_hooks() or current() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return
    for model, args, kwargs in _calls_in_progress():
        if model._modules and model not in _rehearsed:
            _rehearsed.add(model)
            rehearse(model, args, kwargs, device)
            return


def compile_with_model(options: _core.Options, weights: Weights, x: Tensor, channels_last: bool | None) -> None:
    plan = prepare(options, weights, x, channels_last=channels_last)
    start = time.perf_counter()
    plan.native.compile()
    if time.perf_counter() - start > _COMPILED_SECONDS:
        rehearse_caller(x.device)
