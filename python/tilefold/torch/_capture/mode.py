"""Sees every PyTorch call that a model makes, and records it, lets it pass, or first runs what it would read."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from .lazy import Lazy, settle_within, stand_in, tensors_in
from .operation import RULES
from .record import Record
from .translate import CONVOLUTIONS, with_plain_numbers

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse itemsize nbytes"
_METHODS = "size dim numel stride is_contiguous is_floating_point is_complex element_size get_device __len__ __hash__"
# These read no values.
_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch._C._set_grad_enabled, torch._assert),
}
# Nor do these, which make a tensor like another.
_MAKERS = {
    *(getattr(torch, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(getattr(Tensor, f"new_{name}") for name in ("empty", "zeros", "ones", "full", "tensor")),
}
_STARTERS = {
    *CONVOLUTIONS,
    *(getattr(torch.nn.functional, name) for name in ("group_norm", "instance_norm", "batch_norm", "interpolate")),
}


class _Active(threading.local):
    recorder: "Recorder | None" = None


active = _Active()


class Recorder(TorchFunctionMode):
    def __init__(self, record: Record, on_break: Callable[[Any], None] | None = None) -> None:
        self.record, self.on_break = record, on_break

    def begin(self) -> None:
        active.recorder = self
        _push_mode(self)

    def end(self) -> None:
        """Leaves the stack of modes, wherever it is in that, and settles every tensor. It may be called again."""
        if active.recorder is self:
            active.recorder = None
        modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _push_mode(mode)
        self.record.settle_all()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if active.recorder is not self:  # it has ended within a call of its own, after which PyTorch puts it back
            return function(*args, **kwargs or {})
        if function in _QUESTIONS:
            if not types or Lazy not in types:
                return function(*args, **kwargs or {})
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        waits = Lazy in types
        if (waits or function in _STARTERS) and function in RULES:
            record = self.record
            with record.lock:
                result = record.record(function, args, kwargs)
                if result is NotImplemented:
                    result = record.record(function, *with_plain_numbers(args, kwargs))
            if result is not None and result is not NotImplemented:
                return result
        if waits and function in _MAKERS and args and type(args[0]) is Lazy:
            args = stand_in(args[0]._meta), *args[1:]
        if self.record.fresh or self.record.tensors:
            self._prepare(function, args, kwargs)
        return function(*args, **kwargs or {})

    def _prepare(self, function: Any, args: Any, kwargs: Any) -> None:
        """A call that PyTorch makes may read a recorded value, or change what the record has yet to read."""
        record, tensors = self.record, tensors_in((args, kwargs) if kwargs else args, [])
        needed = [each for each in tensors if type(each) is Lazy]
        if not (needed or (record.borrowed and record.reads(tensors))):
            return
        if self.on_break is not None and record.steps:
            self.on_break(function)
        with record.lock:
            record.settle([each for each in needed if each._cell.owner is record])
        settle_within(needed)
