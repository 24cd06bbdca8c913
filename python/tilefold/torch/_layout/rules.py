"""The calls that take a relaid tensor as it is.

None of them returns a view or has values that depend on the layout, and in eager mode each makes a contiguous tensor of
channels-first ones. A rule gives the call's result, or None to have its tensors restored first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._ops.casts import autocast_dtype
from .._ops.norm import normalize
from .._ops.routing import PLAIN, is_direct
from .relaid import Relaid, is_channels_first, mark_exit, shielded

Rule = Callable[[Relaid, Any, tuple[Any, ...], dict[str, Any]], Tensor | None]

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse is_leaf"
_METHODS = "size dim numel is_floating_point is_complex element_size get_device __len__ __hash__"
# These do not depend on the layout.
QUESTIONS = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(torch.numel, torch.is_floating_point, torch.is_complex),
    )
)
_ARITHMETIC = "add sub mul div neg abs pow square sqrt rsqrt reciprocal exp log sin cos tanh sigmoid relu clamp addcmul"
_ACTIVATIONS = "relu relu6 leaky_relu elu selu celu gelu silu mish softplus hardtanh hardswish hardsigmoid"
_TENSORS = frozenset(PLAIN)
_SCALARS = (int, float, type(None))
_MOST_ELEMENTS = 2**31 - 1  # which PyTorch's channels-last kernels can index


def _has_tensor(kwargs: dict[str, Any]) -> bool:
    """Such as `out`."""
    return not _TENSORS.isdisjoint(map(type, kwargs.values()))


def _of_first(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Any other tensor has a value for each channel."""
    x = args[0]
    if not relaid.holds(x) or (kwargs.get("inplace") and id(x) in relaid.lent):
        return None
    return relaid.add(function(*args, **kwargs), x)


def _of_several(relaid: Relaid, operands: Any, is_broadcast: bool, call: Callable[[list[Any]], Any]) -> Tensor | None:
    held, given = [each for each in operands if relaid.holds(each)], list(operands)
    if not held:
        return None
    for at, each in enumerate(operands) if len(held) < len(given) else ():
        if not (isinstance(each, _SCALARS) or relaid.holds(each)):
            if not is_channels_first(each):
                return None
            if not (is_broadcast and each.numel() < held[0].numel()):  # whose gradient is a sum, and so contiguous
                given[at] = shielded(each)
    y = call(given)
    for each in held:
        relaid.add(y, each)
    return y


def _pointwise(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    if kwargs and _has_tensor(kwargs):
        return None
    if len(args) == 1:
        return _of_first(relaid, function, args, kwargs)
    if len(args) == 2 and relaid.holds(args[0]) and (relaid.holds(args[1]) or type(args[1]) in (int, float)):
        relaid.note_read(args[1])
        return relaid.add(function(*args, **kwargs), args[0])
    return _of_several(relaid, args, True, lambda given: function(*given, **kwargs))


def _in_place(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    may_change = relaid.holds(args[0]) and id(args[0]) not in relaid.lent
    return _pointwise(relaid, function, args, kwargs) if may_change else None


def _add(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A stream of residuals that is channels-last in eager mode too stays so, since the first term decides."""
    if (y := _pointwise(relaid, function, args, kwargs)) is not None or kwargs or len(args) != 2:
        return y
    stream, x = args
    is_like = relaid.holds(x) and type(stream) is Tensor and stream.layout is torch.strided and not stream.is_nested
    if is_like and stream.shape == x.shape and stream.stride() == x.stride() and 1 not in x.shape[1:]:
        return mark_exit(function(stream, x))
    return None


def _cat(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    if type(args[0]) not in (list, tuple) or _has_tensor(kwargs):
        return None
    return _of_several(relaid, args[0], False, lambda given: function(given, *args[1:], **kwargs))


def _cast(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Not to another device or memory format."""
    is_of_type = all(type(each) is torch.dtype for each in (*args[1:], *kwargs.values()))
    return _of_first(relaid, function, args, kwargs) if is_of_type else None


def _reduction(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Its result is contiguous for any input."""
    return mark_exit(function(*args, **kwargs)) if relaid.holds(args[0]) and not _has_tensor(kwargs) else None


def _pad(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """What is only cropped may keep the strides that it had."""
    is_plain = type(args[1]) in (list, tuple) and all(type(side) is int and side >= 0 for side in args[1])
    return _of_first(relaid, function, args, kwargs) if is_plain else None


def _dropout(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A mask is drawn in the order of memory."""
    return None if kwargs["training"] and kwargs["p"] else _of_first(relaid, function, args, kwargs)


def _of_batch(dims: tuple[int, ...], relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """With other numbers of axes, PyTorch goes by way of a view."""
    x = args[0]
    fits = relaid.holds(x) and x.dim() in dims and x.numel() <= _MOST_ELEMENTS
    return _of_first(relaid, function, args, kwargs) if fits and "out" not in kwargs else None


def _interpolate(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    try:
        return _of_batch((4, 5), relaid, function, args, kwargs)
    except RuntimeError:  # as for a result with too many elements
        return None


@functools.cache
def _norms_are_channels_first(device: torch.device) -> bool:
    """Whatever their input is."""
    return torch.group_norm(torch.ones(2, 2, 2, 2, device=device).movedim(-1, 1), 1).is_contiguous()


def on_kernels(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, dtype: torch.dtype) -> Tensor | None:
    return normalize(x, weight, bias, groups, eps, dtype) if x.is_cuda and is_direct(x, weight, bias) else None


def _norm(relaid: Relaid, x: Tensor, groups: Any, kwargs: Any, is_cast: bool) -> Tensor | None:
    """Where PyTorch saves a copy of x, for its type or its layout, the model may go on to change x."""
    if type(groups) is not int or type(kwargs["eps"]) is not float:
        return None
    if relaid.holds(x):
        given = relaid.lend(x) if is_cast else x
    elif is_direct(x) and x.device == relaid.device and x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous():
        if not _norms_are_channels_first(x.device):
            return None
        given = shielded(x).clone()
    else:
        return None
    dtype = torch.float32 if is_cast else x.dtype
    y = on_kernels(given, kwargs["weight"], kwargs["bias"], groups, kwargs["eps"], dtype)
    return y if y is None else relaid.add(y, x)


def _is_cast(x: Tensor) -> bool:
    """By autocast, which runs group norm in float32 on CUDA."""
    return x.is_cuda and x.dtype is not torch.float64 and autocast_dtype(x) is not None


def _group_norm(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    x, groups = args
    is_cast = _is_cast(x)
    is_mixed = any(each is not None and each.dtype is not x.dtype for each in (kwargs["weight"], kwargs["bias"]))
    return None if is_mixed and not is_cast else _norm(relaid, x, groups, kwargs, is_cast)


def _instance_norm(relaid: Relaid, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    x, has_history = args[0], kwargs["running_mean"] is not None or kwargs["running_var"] is not None
    if has_history or not kwargs["use_input_stats"] or x.dim() < 3:
        return None
    return _norm(relaid, x, x.shape[1], kwargs, False)


def _named(names: str, *homes: Any, suffix: str = "") -> list[Any]:
    return [getattr(home, name + suffix) for name in names.split() for home in homes if hasattr(home, name + suffix)]


RULES: dict[Any, Rule] = {
    **dict.fromkeys(_named(_ARITHMETIC + " minimum maximum __pow__ __rsub__ __rdiv__", Tensor, torch), _pointwise),
    **dict.fromkeys(_named(_ACTIVATIONS, F), _pointwise),
    **dict.fromkeys(_named(f"{_ARITHMETIC} {_ACTIVATIONS}", Tensor, torch, F, suffix="_"), _in_place),
    **dict.fromkeys(_named("add", Tensor, torch), _add),
    **dict.fromkeys(_named("cat concat concatenate", torch), _cat),
    **dict.fromkeys(_named("to float half bfloat16 clone", Tensor), _cast),
    **dict.fromkeys(_named("mean sum", Tensor, torch), _reduction),
    **dict.fromkeys(
        _named("max_pool2d avg_pool2d adaptive_avg_pool2d dropout2d", F), functools.partial(_of_batch, (4,))
    ),
    **dict.fromkeys(_named("max_pool3d dropout3d", F), functools.partial(_of_batch, (5,))),
    F.batch_norm: functools.partial(_of_batch, (4, 5)),
    F.prelu: _of_first,
    F.pad: _pad,
    F.interpolate: _interpolate,
    F.dropout: _dropout,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
}
