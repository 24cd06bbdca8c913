"""Calls that matter to a record, and that no function mode sees. Each gets a wrapper, which is idle outside a record.

CUDA events and graphs order work, so the record runs before them. A compiled function would trace the mode and the
tensors that wait, so the record ends before it. A subclass, such as `nn.Parameter`, or a DLPack capsule is made only
of an ordinary tensor.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import lazy
from .mode import Recorder, active


@functools.cache
def _precede(owner: Any, name: str, action: Callable[..., None]) -> None:
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (recorder := active.recorder) is not None:
            action(recorder, *args)
        return theirs(*args, **kwargs)

    setattr(owner, name, call)


def _settle(recorder: Recorder, *_: Any) -> None:
    recorder.run(None)


def _end(recorder: Recorder, compiler: Any) -> None:
    if compiler is not None:  # which `torch.compiler.disable` passes
        recorder.end()


@functools.cache
def _follow_cuda() -> None:
    _precede(torch.cuda.Event, "record", _settle)  # which `Stream.wait_stream` and `record_event` call
    for name in ("capture_begin", "capture_end", "replay"):
        _precede(torch.cuda.CUDAGraph, name, _settle)


def _on_values(theirs: Any, at: int) -> Any:
    """`theirs`, once its argument at this place is an ordinary tensor."""

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > at and type(args[at]) is torch.Tensor and not torch.compiler.is_compiling():
            lazy.settle(theirs, [args[at]])
            args = *args[:at], lazy.successor(args[at]), *args[at + 1 :]
        return theirs(*args, **kwargs)

    return call


@functools.cache
def _follow_memory() -> None:
    torch.Tensor._make_subclass = staticmethod(_on_values(torch.Tensor._make_subclass, 1))
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _on_values(torch.utils.dlpack.to_dlpack, 0)


def follow() -> None:
    _follow_memory()
    if torch.cuda.is_initialized():
        _follow_cuda()
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        _precede(compiler, "_callback_from_stance", _end)  # which each call of a compiled function makes
