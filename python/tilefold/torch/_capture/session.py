"""One call of a converted model, from its first recorded step to its last."""

import contextvars
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.utils._device import DeviceContext

from .._ops.kept import Kept
from .._ops.routing import PLAIN, function_modes
from . import unseen
from .lazy import tensors_in
from .mode import Recorder, active
from .program import Program
from .record import Record
from .translate import may_record


class Watcher(Protocol):
    def run(self, program: Program, launch: Callable[[], Any]) -> Any:
        """Must call `launch`, and return its result."""

    def broke(self, function: Any) -> None:
        """This call of the model's made the record run early."""


WATCHER: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


def should_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A subclass among the inputs expects to see PyTorch's calls, as does another mode."""
    if active.recorder is not None or not may_record() or not torch._C._is_torch_function_enabled():
        return False
    if get_eval_frame_callback():  # in a part of a compiled function that the compiler has given up on
        return False
    if function_modes() - {DeviceContext}:
        return False
    tensors = tensors_in((args, kwargs), [])
    return bool(tensors) and all(type(each) in PLAIN for each in tensors)


def record(call: Callable[[], Any], kept: dict[int, Kept] | None, left: set[int]) -> Any:
    """Whatever is still held when the call ends, also by an exception, has become an ordinary tensor."""
    unseen.follow()
    watcher = WATCHER.get()
    recorder = Recorder(Record(kept, left, watcher.run if watcher else None), watcher.broke if watcher else None)
    try:
        recorder.begin()
        return call()
    finally:
        recorder.end()
