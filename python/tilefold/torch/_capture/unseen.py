"""Calls that matter to a record, and that no function mode sees. Each gets a wrapper, which is idle outside a record.

CUDA events and graphs order work, so the record runs before them. A compiled function would trace the mode and the
tensors that wait, so the record ends before it. A subclass, such as `nn.Parameter`, is made only of an ordinary tensor.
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


@functools.cache
def _follow_subclasses() -> None:
    theirs = torch.Tensor._make_subclass

    @functools.wraps(theirs)
    def make(cls: type, data: Any, *args: Any, **kwargs: Any) -> Any:
        if type(data) is torch.Tensor and not torch.compiler.is_compiling():
            lazy.settle(theirs, [data])
            data = lazy.successor(data)
        return theirs(cls, data, *args, **kwargs)

    torch.Tensor._make_subclass = staticmethod(make)  # type: ignore[method-assign]


def follow() -> None:
    _follow_subclasses()
    if torch.cuda.is_initialized():
        _follow_cuda()
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        _precede(compiler, "_callback_from_stance", _end)  # which each call of a compiled function makes
