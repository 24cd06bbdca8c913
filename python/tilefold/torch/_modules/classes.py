"""Converting a module changes its class and nothing else, so that its parameters, hooks and keys stay as they are.

The new class has tilefold's methods just before PyTorch's in its resolution order. A user's subclass therefore keeps
its own `forward`, and reaches tilefold through `super().forward` or `_conv_forward`.
"""

import functools
import sys
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from . import guard, hooks
from .derived import derive


class Converted:
    """The classes are made at run time, so _stored.py tells pickle how to find them."""

    def __prepare_scriptable__(self: Any) -> Any:
        """TorchScript compiles a module's source, so it gets PyTorch's."""
        if getattr(getattr(self, "_tilefold", None), "levels", None):
            raise RuntimeError("a quantised layer cannot be scripted: use torch.save, or call revert first")
        for module in self.modules():
            guard.detach(module)
        restore(self)
        return self


@functools.cache
def converted_class(original: type, mixin: type, base: type) -> type:
    """Puts `mixin` before `base`, which is the class of PyTorch's that `original` derives from."""
    bases = (mixin, base) if original is base else (original, mixin, base)
    return derive(original, bases, {"_tilefold_base": base})


def pytorchs_class(module: Any) -> Any:
    """The one whose methods tilefold's stand in for. The module may have been reverted."""
    if (base := getattr(module, "_tilefold_base", None)) is not None:
        return base
    return next(each for each in type(module).__mro__ if each.__module__.startswith("torch.nn.modules."))


def _unconverted(kind: type) -> type:
    """`fully_shard` and others make a class of their own below the one that they find."""
    if not issubclass(kind, Converted):
        return kind
    if original := vars(kind).get("_tilefold_original"):
        return original
    return _rebased(kind)  # type: ignore[arg-type]


@functools.cache
def _rebased(kind: type) -> type:
    return type(kind)(kind.__name__, tuple(map(_unconverted, kind.__bases__)), dict(vars(kind)))


def original_class(module: nn.Module) -> type:
    return _unconverted(parametrize.type_before_parametrizations(module))


def set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        # PyTorch keeps the parametrizations' properties on a class of their own, directly below the module's real one.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    held = hooks.holders_of_forward(module)
    object.__setattr__(module, "__class__", kind)
    for rebind in held:
        rebind(kind.forward.__get__(module))  # type: ignore[attr-defined]


def restore(module: nn.Module) -> None:
    guard.detach(module)
    if isinstance(module, Converted):
        set_class(module, original_class(module))
        vars(module).pop("_tilefold", None)


def _restore_before_swaps(quantization: Any) -> None:
    """torch.ao makes a quantised module only from one of exactly PyTorch's class."""
    theirs = quantization.swap_module

    @functools.wraps(theirs)
    def swap_module(mod: nn.Module, mapping: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(mod, "qconfig", None) is not None and original_class(mod) in mapping:
            for module in mod.modules():
                restore(module)
        return theirs(mod, mapping, *args, **kwargs)

    quantization.swap_module = swap_module


if _quantization := sys.modules.get("torch.ao.quantization.quantize"):  # `import torch` loads it where it exists
    _restore_before_swaps(_quantization)
