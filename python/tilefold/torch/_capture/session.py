"""One call of a converted model, from its first recorded step to its last."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.utils._device import DeviceContext

from .._ops.kept import Kept
from .._ops.routing import PLAIN, function_modes
from . import unseen
from .audit import Audit
from .budget import Budget
from .lazy import tensors_in
from .limited import LimitedRecorder
from .mode import Recorder, active
from .record import Watcher
from .translate import may_record

WATCHER: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


def should_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A subclass among the inputs expects to see PyTorch's calls, as does another mode."""
    if active.recorder is not None or not may_record() or not torch._C._is_torch_function_enabled():
        return False
    if get_eval_frame_callback():  # in a part of a compiled function that the compiler has given up on
        return False
    if torch._C._len_torch_function_stack() and function_modes() - {DeviceContext}:
        return False
    tensors = tensors_in((args, kwargs), [])
    return bool(tensors) and all(type(each) in PLAIN for each in tensors)


def record(
    call: Callable[[], Any], kept: dict[int, Kept] | None, left: list[int], audit: Audit, budget: Budget | None
) -> Any:
    """Whatever is still held when the call ends, also by an exception, has become an ordinary tensor."""
    unseen.follow()
    if budget is None:
        return _within(Recorder(kept, left, audit, WATCHER.get()), call)
    recorder = LimitedRecorder(kept, left, audit, WATCHER.get(), budget)
    return recorder.conclude(call, _within)


def _within(recorder: Recorder, call: Callable[[], Any]) -> Any:
    try:
        recorder.begin()
        return call()
    finally:
        recorder.end()
