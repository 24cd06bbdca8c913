"""The function mode of a training call. It lets the calls that have a rule take relaid tensors, and restores those for
every other call. A step is nearly bound by the host, so the usual call must do little here."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_fwd_grad_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import handle_torch_function

from ..._frameworks.torch import TORCH
from .._ops.routing import PLAIN, Bystander
from .relaid import Relaid, is_channels_first, shield_inputs, shielded
from .rules import QUESTIONS, RULES

_NO_SUBCLASS = ((), (Tensor,))
_PLAIN_ARGUMENTS = frozenset((*PLAIN, type(None)))
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_GRAD_FN = Tensor.grad_fn.__get__


class _Current(threading.local):
    mode: "Relayer | None" = None


current = _Current()


def is_unwatched() -> bool:
    """Whether autograd is on, and nothing else is shown the tensors of a call. A checkpoint, which repeats its calls
    with no mode, has hooks on saved tensors."""
    return is_grad_enabled() and not (
        _top_saved_tensors_default_hooks(True) or _len_torch_dispatch_stack() or forward_ad._current_level >= 0
    )


def _handle(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The way from `torch.nn.functional` to the mode. PyTorch's own takes longer than a launch."""
    if _is_torch_function_mode_enabled() and _PLAIN_ARGUMENTS.issuperset(map(type, relevant)):
        mode = _pop_torch_function_stack()
        try:
            if type(mode) is Relayer:
                return mode.__torch_function__(function, (), args, kwargs)
        finally:
            _push_on_torch_function_stack(mode)
    return handle_torch_function(function, relevant, *args, **kwargs)


class Relayer(Bystander):
    def __init__(self, device: torch.device) -> None:
        self.relaid = Relaid(device)
        self.is_open, self.is_aside = True, False
        self._index = device.index if device.type == "cuda" else None
        self._stream = None if self._index is None else TORCH.stream(self._index)

    def begin(self) -> None:
        current.mode, F.handle_torch_function = self, _handle
        _push_on_torch_function_stack(self)

    def end(self) -> None:
        """Leaves the stack of modes, wherever it is in that, and restores every tensor. It may be called again."""
        if current.mode is self:
            current.mode = None
        if F.handle_torch_function is _handle:  # a call on another thread only loses time by this
            F.handle_torch_function = handle_torch_function
        for mode in reversed([_pop_torch_function_stack() for _ in range(_len_torch_function_stack())]):
            if mode is not self:
                _push_on_torch_function_stack(mode)
        was_open, self.is_open = self.is_open, False
        if was_open:
            self.restore_all()

    def _has_left_its_stream(self) -> bool:
        return self._index is not None and TORCH.stream(self._index) != self._stream

    def restore_all(self) -> None:
        """The model has ordered no other stream after these copies."""
        if not self._has_left_its_stream():
            self.relaid.restore_all()
            return
        device = self.relaid.device
        own = torch.cuda.ExternalStream(self._stream, device) if self._stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(own):
            self.relaid.restore_all()
        if self.relaid.has_restored:
            own.synchronize()

    def _may_relay(self) -> bool:
        if self.is_open and (_are_functorch_transforms_active() or self._has_left_its_stream()):
            self.end()
        # The forward of an autograd.Function switches forward gradients off, even where it turns the others on.
        return self.is_open and _is_fwd_grad_enabled() and is_unwatched()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUESTIONS:
            return function(*args, **kwargs) if kwargs else function(*args)
        relaid, kwargs = self.relaid, kwargs or {}
        rule = RULES.get(function) if self._may_relay() and args and types in _NO_SUBCLASS else None
        if rule is not None:
            if (y := rule(relaid, function, args, kwargs)) is not None:
                return y
        elif function in _BACKWARDS:  # whose hooks run with this mode off
            relaid.restore_all()
        elif function == _GRAD_FN and relaid.holds(args[0]) and args[0].grad_fn is not None:
            shield_inputs(args[0].grad_fn)
        relaid.restore(args)
        if kwargs:
            relaid.restore(kwargs.values())
        return function(*args, **kwargs)

    def convolve(self, run: Callable[..., Any], x: Any, w: Any, bias: Any, size: Any, last: bool | None) -> Any:
        """Calls a layer's `run` with this mode off, and chooses for a `last` of None. It is NotImplemented unless this
        mode is the first to see calls."""
        if not _is_torch_function_mode_enabled():
            return NotImplemented
        if (first := _pop_torch_function_stack()) is not self:
            _push_on_torch_function_stack(first)
            return NotImplemented
        relaid, self.is_aside = self.relaid, True
        try:
            is_held = relaid.holds(x)
            if self._may_relay() and last is None and self._makes_channels_first(x, w, bias, is_held):
                # With one channel or one pixel, the strides do not tell the backward pass which layout to give.
                is_plain = is_held or (x.shape[1] > 1 and x.stride(1) > 1)
                y = run(x if is_plain else shielded(x), w, bias, size, True)
                return y if y is None else relaid.add(y, x)
            relaid.restore((x, w, bias))
            return run(x, w, bias, size, last)
        finally:
            self.is_aside = False
            _push_on_torch_function_stack(self)

    def _makes_channels_first(self, x: Any, w: Any, bias: Any, is_held: bool) -> bool:
        if not (is_held or (is_channels_first(x) and x.device == self.relaid.device)):
            return False
        return is_channels_first(w) and x.dim() == w.dim() and not self.relaid.holds(w)
