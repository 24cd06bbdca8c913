"""The ways to a tensor that no function mode sees. Each gets a wrapper, which is idle outside a training call.

A native extension's function cannot be wrapped, so nothing is relaid in a process that has loaded one.
"""

import concurrent.futures
import functools
import threading
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import _system
from .._capture.unseen import hide_modes
from .._entries import precede, precede_compiled, precede_torchscript, preceded
from .mode import current


def _restore(*_: Any, **__: Any) -> None:
    if (mode := current.mode) is not None and not mode.is_aside:
        mode.restore_all()


def _end(*_: Any, **__: Any) -> None:
    if (mode := current.mode) is not None and not mode.is_aside:
        mode.end()


class _Method(staticmethod):
    """A method of tensors that `torch.compile` would not know in a wrapper. It gets that from a static method, to
    whose `__get__` it gives only the class."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs)
        self.ours = preceded(theirs, [_restore])

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        method = self.__func__ if current.mode is None else self.ours
        return method.__get__(tensor, kind) if isinstance(tensor, Tensor) else method


def _begin_function(context: Any, /, *_: Any, **__: Any) -> None:
    """Each `Function.apply` makes its context first, even if it was bound long ago. `forward` may save any tensor."""
    if torch.compiler.is_compiling() or (mode := current.mode) is None or mode.is_aside:
        return
    if not getattr(context, "_forward_cls", type(context)).__module__.startswith("tilefold.torch._ops."):
        mode.restore_all()


@functools.cache
def has_extension() -> bool:
    """Whether the process may have a module, apart from PyTorch's own, that takes tensors in C++."""
    found = _system.modules_that_link("THPVariableClass")
    return found is None or bool(found - {Path(torch._C.__file__).resolve()})


def _follow_imports() -> None:
    theirs = preceded(ExtensionFileLoader.create_module, [_end])

    @functools.wraps(theirs)
    def create_module(loader: Any, spec: Any) -> Any:
        try:
            return theirs(loader, spec)
        finally:
            has_extension.cache_clear()

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign, assignment]


def _follow_aliases() -> None:
    for owner, name in ((Tensor, "__new__"), (Tensor, "_make_subclass"), (torch.autograd.Variable, "__new__")):
        precede(owner, name, _restore)
    for name in ("as_subclass", "set_"):
        setattr(Tensor, name, _Method(getattr(Tensor, name)))
    precede(torch, "to_dlpack", _restore)
    precede(torch.utils.dlpack, "to_dlpack", _restore)
    precede(torch._functorch.vmap, "_create_batched_inputs", _restore)


def _follow_other_runtimes() -> None:
    precede_torchscript(_restore, _end)
    for name in ("run", "boxed_run"):
        precede(getattr(getattr(torch._C, "_aoti", None), "AOTIModelPackageLoader", None), name, _restore)
    group = getattr(torch.distributed, "ProcessGroup", None)
    for name in dir(group):
        if name.removeprefix("_").startswith(("all", "broadcast", "gather", "recv", "reduce", "scatter", "send")):
            precede(group, name, _restore)


def _follow_compiler() -> None:
    from torch._dynamo import eval_frame, trace_rules  # slow to import, but PyTorch's optimisers need them too

    trace_rules.get_tensor_method()  # which it remembers, and must not find wrapped
    precede_compiled(eval_frame, _end)


@functools.cache
def follow() -> None:
    hide_modes()
    _follow_compiler()
    BackwardCFunction.__init__ = _begin_function
    _follow_imports()
    _follow_aliases()
    _follow_other_runtimes()
    # Another thread has no mode. Queues and events wake it by a condition.
    precede(threading.Thread, "start", _restore)
    precede(threading.Condition, "notify", _restore)
    precede(concurrent.futures.ThreadPoolExecutor, "submit", _restore)
    # A later copy would come after the event, or be a part of the graph.
    precede(torch.cuda.Event, "record", _end)
    precede(torch.cuda.CUDAGraph, "capture_begin", _end)
