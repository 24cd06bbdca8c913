"""Converting a module changes its class and nothing else, so that its parameters, hooks and keys stay as they are.

The new class has tilefold's methods just before PyTorch's in its resolution order. A user's subclass therefore keeps
its own `forward`, and reaches tilefold through `super().forward` or `_conv_forward`.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


class Converted:
    _tilefold_original: type

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        kind = parametrize.type_before_parametrizations(self)
        return _blank, (kind._tilefold_original, kind._tilefold_mixin, kind._tilefold_base), self.__getstate__()


def _blank(original: type, mixin: type, base: type) -> Any:
    return object.__new__(_converted_class(original, mixin, base))


@functools.cache
def _converted_class(original: type, mixin: type, base: type) -> type:
    bases = (mixin, base) if original is base else (original, _converted_class(base, mixin, base))
    ancestry = {"_tilefold_original": original, "_tilefold_mixin": mixin, "_tilefold_base": base}
    return type(original.__name__, bases, {"__module__": "tilefold.torch"} | ancestry)


def _set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        # PyTorch keeps the parametrizations' properties on a class of their own, directly below the module's real one.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def original_class(module: nn.Module) -> type:
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_tilefold_original", kind)


def mix_in(module: nn.Module, mixin: type, base: type) -> None:
    """Puts `mixin` before `base`, which is the class of PyTorch's that the module derives from."""
    _set_class(module, _converted_class(original_class(module), mixin, base))


def restore(module: nn.Module) -> bool:
    """Returns whether the module had a class that `mix_in` gave it."""
    original = original_class(module)
    if original is parametrize.type_before_parametrizations(module):
        return False
    _set_class(module, original)
    return True
