"""The function mode that sees every PyTorch call that a model makes, and records it, lets it pass, or first runs what
it would read. Its hot path is python/native/capture/tape.cpp, which is told here what it needs of PyTorch."""

import functools
import threading
from typing import Any

import torch
from torch import _C, Tensor, _tensor
from torch._C import _is_torch_function_mode_enabled, _pop_torch_function_stack, _push_on_torch_function_stack
from torch.nn import functional as F
from torch.overrides import handle_torch_function

from ... import _core
from ..._frameworks.torch import TORCH
from . import lazy
from .meta import Meta, is_dense, meta_of
from .operation import RULES
from .record import Record
from .translate import CONVOLUTIONS, IN_FP8, WATCHERS, one_of, precision, translate, with_plain_numbers

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse itemsize nbytes"
_METHODS = "size dim numel stride is_contiguous is_floating_point is_complex element_size get_device __len__ __hash__"
# These read no values.
QUESTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex, _C._set_grad_enabled, torch._assert),
)
# Nor do these, which make a tensor like another.
_MAKERS = {
    *(getattr(torch, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(getattr(Tensor, f"new_{name}") for name in ("empty", "zeros", "ones", "full", "tensor")),
}
# These are worth recording even on ordinary tensors.
STARTERS = (
    *CONVOLUTIONS,
    *(getattr(F, name) for name in ("group_norm", "instance_norm", "batch_norm", "interpolate")),
)


class _Active(threading.local):
    recorder: "Recorder | None" = None


active = _Active()
_open: set["Recorder"] = set()


def offer(function: Any, args: Any, kwargs: Any = None) -> Any:
    """The call's result if a recorder is the first mode to see it, or else NotImplemented.

    PyTorch's own way to a mode parses the arguments or searches them for subclasses, which takes longer than recording.
    """
    if not _is_torch_function_mode_enabled():
        return NotImplemented
    mode = _pop_torch_function_stack()
    try:
        return mode.__torch_function__(function, (), args, kwargs) if type(mode) is Recorder else NotImplemented
    finally:
        _push_on_torch_function_stack(mode)


def _handle(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = offer(function, args, kwargs)
    return handle_torch_function(function, relevant, *args, **kwargs) if result is NotImplemented else result


class Recorder(Record):
    """While any is open, the Python functions of `Tensor` and `torch.nn.functional` reach it by `_handle`."""

    def begin(self) -> None:
        active.recorder = self
        _open.add(self)
        F.handle_torch_function = _tensor.handle_torch_function = _handle
        _push_on_torch_function_stack(self)

    def end(self) -> None:
        """Leaves the stack of modes, wherever it is in that, and settles every tensor. It may be called again."""
        self.is_open = False
        _open.discard(self)
        if not _open:
            F.handle_torch_function = _tensor.handle_torch_function = handle_torch_function
        if active.recorder is self:
            active.recorder = None
        modes = [_pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _push_on_torch_function_stack(mode)
        self.run(None)

    def fall_back(self, function: Any, args: Any, kwargs: Any, has_no_signature: bool) -> Any:
        """A call that PyTorch makes may read a recorded value, or change what the record has yet to read."""
        if has_no_signature:
            result = self.record(function, *with_plain_numbers(args, kwargs))
            if result is not None and result is not NotImplemented:
                return result
        if function in _MAKERS and args and (meta := _core.lazy_meta(args[0])) is not None:
            args = lazy.stand_in(meta), *args[1:]
        tensors = lazy.tensors_in((args, kwargs), [])
        lazy.settle(function, tensors)
        if self.reads(tensors):
            self.settle(function, [])
        return function(*args, **kwargs)


def _covers(view: Meta, whole: Meta) -> bool:
    return view.shape.numel() == whole.shape.numel() and is_dense(view)


_core.adopt_capture(
    tensor=Tensor,
    blank=lazy.blank,
    describe=lambda tensor: (tensor.data_ptr(), one_of(meta_of(tensor))),
    translate=translate,
    covers=_covers,
    stream=TORCH.stream,
    storage_id=_C._storage_id,
    storage=_C.TensorBase.untyped_storage,
    data_ptr=_C.TensorBase.data_ptr,
    without_modes=_C.DisableTorchFunction,
    kinds={
        **dict.fromkeys(RULES, _core.Kind.follower),
        **dict.fromkeys(STARTERS, _core.Kind.starter),
        **dict.fromkeys(QUESTIONS, _core.Kind.question),
    },
    # Values of these types are part of a signature by their hash and equality.
    plain_types=(type(None), bool, str, type(...), torch.dtype, torch.device, torch.memory_format),
    # So are the answers of these functions: always, if the first says True, and for each convolution.
    conditions=(_C._is_any_autocast_enabled, *WATCHERS, _C._is_fwd_grad_enabled, torch.is_inference_mode_enabled),
    under_autocast=tuple(
        functools.partial(ask, kind)
        for ask in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for kind in ("cpu", "cuda")
    ),
    conditions_of=dict.fromkeys(CONVOLUTIONS, (_C._get_cudnn_enabled, precision, _C._get_mkldnn_enabled, IN_FP8.get)),
)
