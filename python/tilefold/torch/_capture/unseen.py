"""Calls that matter to a record, and that no function mode sees. Each gets a wrapper, which is idle outside a record.

CUDA events and graphs order work, so the record runs before them. A compiled function would trace the mode and the
tensors that wait, so the record ends before it. TorchScript may read or write any tensor, and a storage write its
own, so the record runs first. A subclass, such as `nn.Parameter`, or a DLPack capsule is made only of an ordinary
tensor. And code that asks whether a mode is at work is not told of tilefold's.
"""

import functools
import sys
from typing import Any

import torch
from torch.overrides import has_torch_function

from ... import _core
from .._entries import precede, precede_compiled, precede_torchscript
from .._ops.routing import Bystander
from . import lazy, memory_methods
from .mode import Recorder, active

_HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # which later releases of PyTorch lack


def _settle(*_: Any, **__: Any) -> None:
    if (recorder := active.recorder) is not None:
        recorder.run(None)


def _give_values(script: Any, /, *args: Any, **kwargs: Any) -> None:
    if (recorder := active.recorder) is not None:
        lazy.settle(script, lazy.tensors_in((args, kwargs), []))
        if recorder.steps:
            recorder.settle(script, [])


def _end() -> None:
    if (recorder := active.recorder) is not None:
        recorder.end()


@functools.cache
def _follow_cuda() -> None:
    precede(torch.cuda.Event, "record", _settle)  # which `Stream.wait_stream` and `record_event` call
    for name in ("capture_begin", "capture_end", "replay"):
        precede(torch.cuda.CUDAGraph, name, _settle)


def _on_values(theirs: Any, at: int) -> Any:
    """`theirs`, once its argument at this place is an ordinary tensor."""

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > at and type(args[at]) is torch.Tensor and not torch.compiler.is_compiling():
            lazy.settle(theirs, [args[at]])
            args = *args[:at], lazy.successor(args[at]), *args[at + 1 :]
        return theirs(*args, **kwargs)

    return call


def _follow_memory() -> None:
    lazy.guard_attributes()
    torch.Tensor.__new__ = staticmethod(_on_values(torch.Tensor.__new__, 1))
    torch.Tensor._make_subclass = staticmethod(_on_values(torch.Tensor._make_subclass, 1))
    for name in ("__setitem__", "copy_", "fill_", "resize_"):
        precede(torch.UntypedStorage, name, _settle)


def _follow_addresses() -> None:
    """From the import on, since an address may be taken long before the first record."""
    memory_methods.replace_all()
    theirs = _on_values(torch.utils.dlpack.to_dlpack, 0)

    @functools.wraps(theirs)
    def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
        capsule = theirs(data, *args, **kwargs)
        _core.expose(data)
        return capsule

    torch.to_dlpack = torch.utils.dlpack.to_dlpack = to_dlpack


def _has_other_function(relevant: Any, /) -> Any:
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return has_torch_function(relevant)
    mode = torch._C._pop_torch_function_stack()
    try:
        return not isinstance(mode, (Recorder, Bystander)) or _has_other_function(relevant)
    finally:
        torch._C._push_on_torch_function_stack(mode)


@functools.cache
def hide_modes() -> None:
    """Under a mode PyTorch's transformer layers leave their fast path, and give padded positions other values."""
    torch.overrides.has_torch_function = _has_other_function
    if _HAS_TORCHSCRIPT:
        torch.jit._builtins._register_builtin(_has_other_function, "aten::has_torch_function")


@functools.cache
def _follow_pytorch() -> None:
    hide_modes()
    _follow_memory()
    precede_torchscript(_give_values, _settle)


def follow() -> None:
    _follow_pytorch()
    if torch.cuda.is_initialized():
        _follow_cuda()
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        precede_compiled(compiler, _end)


_follow_addresses()
