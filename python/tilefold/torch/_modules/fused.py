"""The modules whose calls are recorded and run as fused graphs.

Such a module gets a subclass that wraps `forward` and its class's other public methods, such as `decode`. The outermost
of these calls holds the record, or with autograd on the mode of `_layout`, and the others pass straight through.
In a channels-last model, every module that has code of its own gets such a subclass, which guards the norms.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._capture import session
from .._capture.audit import Audit, Conduct
from .._capture.budget import Budget
from .._capture.lazy import tensors_in
from .._capture.mode import active
from .._capture.translate import IN_FP8
from .._layout import session as layouts
from .._ops.kept import Kept
from . import guard
from .classes import Converted, original_class
from .derived import derive
from .exact import asks_for_classes, is_its_own_last_class

# Recording costs a little on every call, which a module made mostly of linear layers would not win back.
_LEAST_SHARE_OF_FILTERS = 0.25
_WAITING = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_NO_LIMIT = (
    "memory_limit does not hold for this call, which is not recorded. That takes autograd off, as under "
    "torch.no_grad(), plain tensors as inputs, and no tracer or other mode"
)


@dataclass
class Fusion:
    """_stored.py says what a copy or a pickle takes of it."""

    frozen: bool
    left: tuple[nn.Module, ...] = ()  # the layers that PyTorch is to run
    records: bool = True
    guards: bool = False
    memory_limit: int | None = None
    precision: str | None = None
    relays: bool = False  # whether its inner tensors may be channels-last in training
    kept: dict[int, Kept] = field(default_factory=dict)
    conduct: Conduct = field(default_factory=Conduct)


class Fused(Converted):
    _tilefold = Fusion(False)  # for a module made by calling a converted one's class

    def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        """Parameters that were made in inference mode keep no count of their changes."""
        for kept in self._tilefold.kept.values():
            kept.release()
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]


def is_recorded(module: nn.Module) -> bool:
    return isinstance(module, Fused) and module._tilefold.records


def _recording(original: type, name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = getattr(original, name)
        # A bound method may have been kept past `revert`.
        if not isinstance(self, Fused):
            return theirs(self, *args, **kwargs)
        fusion, compiling = self._tilefold, torch.compiler.is_compiling()
        if not compiling and fusion.records and IN_FP8.get() != (fusion.precision == "fp8"):
            token = IN_FP8.set(not IN_FP8.get())
            try:
                return method(self, *args, **kwargs)
            finally:
                IN_FP8.reset(token)
        if fusion.guards and (compiling or active.recorder is None) and guard.is_needed(self, args, kwargs):
            return guard.guarded(method, self, args, kwargs)
        if compiling or not (fusion.records and session.should_record(args, kwargs)):
            if (
                not compiling
                and fusion.memory_limit is not None
                and active.recorder is None
                and tensors_in((args, kwargs), [])
            ):
                warnings.warn(_NO_LIMIT, stacklevel=2)
            if not compiling and fusion.relays:
                return layouts.call(theirs, self, args, kwargs)
            return theirs(self, *args, **kwargs)
        layouts.end()
        kept, left = fusion.kept if fusion.frozen else None, [id(layer.weight) for layer in fusion.left]
        audit = Audit(fusion.conduct, (id(self), name))
        budget = (
            None
            if fusion.memory_limit is None
            else Budget(fusion.memory_limit, self, tensors_in((args, kwargs), [])[0].device)
        )
        return session.record(lambda: theirs(self, *args, **kwargs), kept, left, audit, budget)

    method.__code__ = method.__code__.replace(co_name=name)  # torch.compile limits its graphs for each code object
    wrapped: Any = functools.wraps(getattr(original, name))(method)
    with contextlib.suppress(ValueError):  # `inspect.getfullargspec` looks no further
        wrapped.__signature__ = inspect.signature(wrapped)
    return wrapped


def _methods_of(kind: type) -> Iterator[str]:
    for name in dir(kind):
        found = inspect.getattr_static(kind, name)
        is_own = not (name.startswith("_") or hasattr(nn.Module, name) or hasattr(nn.Sequential, name))
        if (name == "forward" or is_own) and inspect.isfunction(found) and not any(waits(found) for waits in _WAITING):
            yield name


@functools.cache
def fused_class(original: type) -> type:
    return derive(original, (Fused, original), {name: _recording(original, name) for name in _methods_of(original)})


def _may_be_fused(module: nn.Module) -> bool:
    """Not a lone layer, nor a module that is scripted, compiled, or pickled in a way of its own."""
    kind = original_class(module)
    if isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin)) or is_its_own_last_class(kind):
        return False
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return False
    is_pytorchs = kind.__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)
    return not is_pytorchs and any(getattr(kind, name) is not nn.Module.forward for name in _methods_of(kind))


def _is_convolutional(module: nn.Module) -> bool:
    tensors = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    filters = sum(each.numel() for each in tensors if each.dim() > 2)
    return filters > 0 and filters >= _LEAST_SHARE_OF_FILTERS * sum(each.numel() for each in tensors if each.dim() > 1)


def modules_to_fuse(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost convolutional modules, and their parts, such as a decoder, which may be called alone."""
    asks = asks_for_classes(original_class(module))
    if _may_be_fused(module) and _is_convolutional(module):
        yield module
        if not (isinstance(module, nn.Sequential) or asks):
            yield from (part for part in module.children() if _may_be_fused(part) and _is_convolutional(part))
    elif not (isinstance(module, torch.jit.ScriptModule) or asks):
        for part in module.children():
            yield from modules_to_fuse(part)


def _has_code(kind: type) -> bool:
    own = [vars(each) for each in kind.__mro__[:-1] if not each.__module__.startswith("torch.nn.")]
    return any(inspect.isfunction(value) and name != "__init__" for each in own for name, value in each.items())


def modules_to_guard(
    module: nn.Module, is_outermost: bool = True, keeps_class: bool = False
) -> Iterator[tuple[nn.Module, bool]]:
    """Each that may call a norm, in its own code or in a hook of a part, and whether it may change its class."""
    kind = original_class(module)
    if isinstance(module, torch.jit.ScriptModule):
        return
    may_change = not keeps_class and _may_be_fused(module) and not isinstance(module, Converted)
    if _has_code(kind) or (is_outermost and may_change):
        yield module, may_change
    for part in module.children():
        yield from modules_to_guard(part, False, keeps_class or asks_for_classes(kind))
