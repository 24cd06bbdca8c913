"""One convolution by PyTorch's rules: autograd, autocast, subclasses, and inputs without a batch axis."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._frameworks.torch import TORCH, is_tracked
from . import autograd, composite, kernels, standard
from .casts import autocast, autocast_dtype, autocast_parameter, check_same_type
from .kept import Kept
from .recipe import Recipe
from .routing import DIRECT, Route, route


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, recipe: Recipe, way: Route, kept: Kept | None = None) -> Tensor:
    """`way` is what `route` said of the tensors. With `kept`, the weights stay packed unless autograd is at work."""
    if way is not DIRECT or x.ndim != w.ndim:
        return _by_detour(x, w, bias, recipe, way, kept)
    if (dtype := autocast_dtype(x)) is not None:
        given = w, bias
        x, w, bias = autocast(x, dtype), autocast_parameter(w, dtype), autocast_parameter(bias, dtype)
        kept = kept if w is given[0] and bias is given[1] else None
    elif x.dtype is not w.dtype:
        check_same_type(x, w)
    if is_tracked((x, w, bias)):
        y = autograd.convolve(x, w, bias, None, recipe, False)
    else:
        y = kernels.forward(x, w, bias, None, recipe, None, kept)
    return _by_pytorch(x, w, bias, recipe) if y is None else y


def _by_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    function, arguments = standard.function_for(recipe.geometry, w.dim() - 2)
    y = standard.activate(function(x, w, bias, *arguments), recipe.activation)
    return standard.arranged(y, recipe.channels_last, 1 - w.dim())


def _by_detour(x: Tensor, w: Tensor, bias: Tensor | None, recipe: Recipe, way: Route, kept: Kept | None) -> Tensor:
    if way is Route.UNDER_SUBCLASS:
        function, arguments = standard.function_for(recipe.geometry, w.dim() - 2)
        with _BeneathSubclass(function, (w, bias, *arguments), recipe._replace(activation=None), kept):
            y = x.__torch_function__(function, (type(x),), (x, w, bias, *arguments), {})
        return standard.activate(y, recipe.activation)
    if way is Route.PAST_DEVICE_CONTEXT:
        TORCH.expose((x, w))
        with torch._C.DisableTorchFunction():
            return convolve(x, w, bias, recipe, DIRECT, kept)
    if way is not Route.PYTORCH and x.dim() == w.dim() - 1:
        return convolve(x.unsqueeze(0), w, bias, recipe, way, kept).squeeze(0)
    if way is Route.TRACED and x.dim() == w.dim():
        return composite.convolve(x, w, bias, recipe, autocast_dtype(x))
    return _by_pytorch(x, w, bias, recipe)


class _BeneathSubclass(TorchFunctionMode):
    """A subclass, such as MONAI's MetaTensor, sees PyTorch's function. If it then calls that, the kernels run."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], recipe: Recipe, kept: Kept | None) -> None:
        self.function, self.arguments, self.recipe, self.kept = function, arguments, recipe, kept

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        same = function is self.function and not kwargs and list(map(id, args[1:])) == list(map(id, self.arguments))
        if not same or (type(args[0]) is not Tensor and torch._C._is_torch_function_enabled()):
            return function(*args, **kwargs or {})
        x, w, bias = args[0].as_subclass(Tensor), args[1], args[2]
        return convolve(x, w, bias, self.recipe, route(x, w, bias), self.kept)
