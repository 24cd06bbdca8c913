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
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._call import Weights
from .._frameworks.torch import STAND_IN_DEVICE
from . import _ahead
from ._geometry import Recipe
from ._kernels import prepare_forward

_COMPILED_SECONDS = 0.08  # between loading a kernel from the cache and compiling it
_WRAPPERS = ("torch.nn.parallel", "torch.distributed")  # their modules talk to other devices, even to be copied

_rehearsed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _stand_in(tensor: Tensor) -> Tensor:
    meta = _ahead.stand_in(tensor)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(meta, tensor.requires_grad)
    if not tensor.requires_grad:
        return meta
    return meta.requires_grad_().clone()  # no leaf, since the model may change it in place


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
def keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def rehearse(model: nn.Module, args: Any, kwargs: Any, device: torch.device) -> None:
    """Compiles the kernels that `model(*args, **kwargs)` would need, as far as meta tensors can tell."""
    futures: Any = []
    tokens = STAND_IN_DEVICE.set(device), _ahead.started.set(futures)
    # A checkpoint around the real call counts the tensors that are saved, and must not see these.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    try:
        with suppress(Exception), keeping_random_state(device), unseen, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model, args, kwargs = _understudy(model, args, kwargs)
            model.forward(*args, **kwargs)
    finally:
        STAND_IN_DEVICE.reset(tokens[0])
        _ahead.started.reset(tokens[1])
    wait(futures)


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


def _has_wrapper(model: nn.Module) -> bool:
    return any(kind.__module__.startswith(_WRAPPERS) for module in model.modules() for kind in type(module).__mro__)


def rehearse_caller(device: torch.device) -> None:
    """If a model's rehearsal stopped short of this layer, the turn passes to the next module inside it."""
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if has_global_hooks() or STAND_IN_DEVICE.get() or capturing:
        return
    for model, args, kwargs in _calls_in_progress():
        if model._modules and model not in _rehearsed and not _has_wrapper(model):
            _rehearsed.add(model)
            rehearse(model, args, kwargs, device)
            return


def compile_with_model(x: Tensor, weights: Weights, recipe: Recipe) -> None:
    plan = prepare_forward(x, weights, None, recipe)
    start = time.perf_counter()
    plan.native.compile()
    if time.perf_counter() - start > _COMPILED_SECONDS:
        rehearse_caller(x.device)
