"""From a call to its Operation, by its rule. python/native/capture/signature.hpp remembers the answer."""

import contextvars
import functools
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ... import _core
from ..._frameworks import CPU
from .._ops.casts import autocast_dtype
from .._ops.routing import PLAIN
from . import lazy, rules  # noqa: F401 (rules fills RULES)
from .meta import meta_of
from .operation import RULES, Builder, Decline, Operation, Place, Views

_C = torch._C
CONVOLUTIONS = [function for function in RULES if function.__name__.startswith("conv")]
# Each of these is true while something else follows PyTorch's calls.
WATCHERS = (
    _C.is_grad_enabled,
    _C._len_torch_dispatch_stack,
    _C._is_tracing,
    _C._are_functorch_transforms_active,
    lambda: forward_ad._current_level >= 0,
)
_AS_THEY_ARE = frozenset((int, float, bool, str, type(None)))
precision = functools.partial(_C._get_fp32_precision_getter, "cuda", "conv")
# Whether the module that is running was converted with precision="fp8".
IN_FP8 = contextvars.ContextVar("in_fp8", default=False)


@functools.lru_cache(maxsize=65536, typed=True)
def one_of(value: Any) -> Any:
    """Signatures and places are compared by address, so equal ones should be one object."""
    return value


def may_record() -> bool:
    for watches in WATCHERS:  # noqa: SIM110 (a generator would double the time)
        if watches():
            return False
    return True


def _map(change: Any, value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*_map(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {name: _map(change, each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_map(change, each) for each in value)
    return change(value)


def _plain(value: Any, reads_tensors: bool) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind in PLAIN:
        if not reads_tensors or value.dim() or _core.lazy_meta(value) is not None:
            return value
        is_number = value.is_cpu or (value.is_cuda and not value.is_floating_point())
        return value.item() if is_number and value.dtype is not torch.uint8 else value  # which indexes as a mask
    if isinstance(value, (list, tuple)):
        values = [_plain(each, reads_tensors) for each in value]
        return values if isinstance(value, list) else tuple(values)
    if kind is slice:
        return slice(*_plain((value.start, value.stop, value.step), reads_tensors))
    return float(value) if isinstance(value, float) else int(value) if isinstance(value, numbers.Integral) else value


def with_plain_numbers(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For NumPy's numbers, and for tensors with no axes that stand for one: in a size or a padding, or on the CPU."""
    reads_tensors = bool(args and isinstance(args[0], Tensor) and args[0].dim())
    return _plain(args, reads_tensors), {name: _plain(value, reads_tensors) for name, value in kwargs.items()}


def translate(function: Any, args: Any, kwargs: Any) -> Operation | Views | None:
    tensors: list[Tensor] = []
    _map(lambda value: isinstance(value, Tensor) and tensors.append(value), (args, kwargs))  # type: ignore[func-returns-value]
    inference = torch.is_inference_mode_enabled()
    # The forward of an autograd.Function switches forward gradients off. It is where native code is called from.
    if not (tensors and may_record() and (inference or _C._is_fwd_grad_enabled())):
        return None
    device = tensors[0].device
    with _C.DisableTorchFunction():
        autocast = autocast_dtype(tensors[0])
    fp8 = IN_FP8.get() and function in CONVOLUTIONS
    if fp8 and device.type in ("cpu", "cuda"):
        _core.check_precision("fp8", CPU if device.index is None else device.index)
    tf32 = device.type == "cuda" and _C._get_cudnn_enabled() and precision() == "tf32"
    builder = Builder(device, autocast, tf32, fp8)

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return builder.argument(_core.lazy_meta(value) or meta_of(value))

    try:
        found = RULES[function](builder, *_map(describe, args), **_map(describe, kwargs or {}))
    except (Decline, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None  # PyTorch will run the call, or refuse it in its own words
    found.place = one_of(Place(device, inference))
    if isinstance(found, Views):
        found.metas = [
            each and (functools.partial(lazy.stand_in, each) if 0 in each.shape else one_of(each))
            for each in found.metas
        ]
        return found
    found.meta = one_of(found.meta)
    inputs = [each for each in builder.args if each.node >= 0]
    found.arguments = tuple((each.index, one_of(each.meta), each.index in found.weights) for each in inputs)
    return found
