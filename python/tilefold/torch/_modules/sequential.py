"""Folds the batch norm and the activation that follow a quantised layer into it.

The container decides on each call, and the modules themselves stay as they are. So a shared activation, a slice of the
container, a hook added later and a batch norm put back into training all do what they did before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._ops import int8
from .._ops.recipe import Recipe
from .classes import Converted, original_class
from .layers import Layer

_NORMS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}
_ACTIVATIONS: dict[type, Callable[[Any], Any]] = {
    nn.ReLU: lambda _: "relu",
    nn.ReLU6: lambda _: "relu6",
    nn.Hardtanh: lambda module: ("clamp", module.min_val, module.max_val),
    nn.LeakyReLU: lambda module: ("leaky_relu", module.negative_slope),
    nn.Sigmoid: lambda _: "sigmoid",
    nn.Tanh: lambda _: "tanh",
    nn.SiLU: lambda _: "silu",
    nn.GELU: lambda module: "gelu" if module.approximate == "none" else None,
    nn.Hardswish: lambda _: "hardswish",
}


def _unobserved(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _takes_followers(module: Any, x: Any) -> bool:
    layer: Any = module
    if not (isinstance(module, Layer) and layer._tilefold.levels and isinstance(x, Tensor)):
        return False
    usual = layer._tilefold_is_usual() and type(layer).__call__ is nn.Module.__call__
    return usual and x.dim() == len(layer.kernel_size) + 2 and _unobserved(layer)


def _folds_into(layer: Any, norm: Any) -> bool:
    if _NORMS.get(original_class(norm)) != len(layer.kernel_size) or norm.num_features != layer.out_channels:
        return False
    return not norm.training and norm._buffers["running_var"] is not None and _unobserved(norm)


def _as_activation(module: Any) -> Any:
    describe = _ACTIVATIONS.get(type(module))
    return describe(module) if describe and _unobserved(module) else None


class Sequential(Converted):
    def forward(self: Any, input: Any) -> Any:
        modules = list(self)
        hooked = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        fusing = not (torch.compiler.is_compiling() or hooked)
        while modules:
            module = modules.pop(0)
            norm = activation = None
            if fusing and modules and _takes_followers(module, input):
                if input.is_cpu and _folds_into(module, modules[0]):  # on CUDA it would be folded on every call
                    norm = modules.pop(0)
                if modules and (activation := _as_activation(modules[0])):
                    modules.pop(0)
            if norm is None and activation is None:
                input = module(input)
            else:
                settings, (x, geometry) = module._tilefold, module._tilefold_prepare(input)
                recipe = Recipe(geometry, activation, settings.channels_last)
                input = int8.convolve(x, module.weight, module.bias, norm, recipe, settings.levels, settings.integers)
        return input
