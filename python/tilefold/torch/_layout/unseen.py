"""The ways to a tensor that no function mode sees. Each gets a wrapper, which is idle outside a training call.

A native extension's function cannot be wrapped, so nothing is relaid in a process that has loaded one.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import _system
from .._capture.unseen import hide_modes
from .mode import Relayer, current

Action = Callable[[Relayer], None]


def _preceded(theirs: Any, action: Action) -> Any:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (mode := current.mode) is not None and not mode.is_aside:
            action(mode)
        return theirs(*args, **kwargs)

    return call


def _precede(owner: Any, name: str, action: Action = Relayer.restore_all) -> None:
    """Releases and builds of PyTorch differ in what they have."""
    if theirs := getattr(owner, name, None):
        call = _preceded(theirs, action)
        setattr(owner, name, staticmethod(call) if name in ("__new__", "_make_subclass") else call)


class _Method(staticmethod):
    """A method of tensors that `torch.compile` would not know in a wrapper. It gets that from a static method, to
    whose `__get__` it gives only the class."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs)
        self.ours = _preceded(theirs, Relayer.restore_all)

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
    theirs = _preceded(ExtensionFileLoader.create_module, Relayer.end)

    @functools.wraps(theirs)
    def create_module(loader: Any, spec: Any) -> Any:
        try:
            return theirs(loader, spec)
        finally:
            has_extension.cache_clear()

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign, assignment]


def _follow_aliases() -> None:
    for owner, name in ((Tensor, "__new__"), (Tensor, "_make_subclass"), (torch.autograd.Variable, "__new__")):
        _precede(owner, name)
    for name in ("as_subclass", "set_"):
        setattr(Tensor, name, _Method(getattr(Tensor, name)))
    _precede(torch, "to_dlpack")
    _precede(torch.utils.dlpack, "to_dlpack")
    _precede(torch._functorch.vmap, "_create_batched_inputs")


def _follow_other_runtimes() -> None:
    for name in ("ScriptFunction", "ScriptMethod"):
        _precede(getattr(torch._C, name, None), "__call__")
    _precede(torch._C, "_create_function_from_trace", Relayer.end)
    _precede(getattr(torch._C, "ScriptModule", None), "_create_method_from_trace", Relayer.end)
    for name in ("run", "boxed_run"):
        _precede(getattr(getattr(torch._C, "_aoti", None), "AOTIModelPackageLoader", None), name)
    group = getattr(torch.distributed, "ProcessGroup", None)
    for name in dir(group):
        if name.removeprefix("_").startswith(("all", "broadcast", "gather", "recv", "reduce", "scatter", "send")):
            _precede(group, name)


def _follow_compiler() -> None:
    """Each call of a compiled function asks for its callback. `torch.compiler.disable` asks with None."""
    from torch._dynamo import eval_frame, trace_rules  # slow to import, but PyTorch's optimisers need them too

    trace_rules.get_tensor_method()  # which it remembers, and must not find wrapped
    theirs = eval_frame._callback_from_stance
    ending = _preceded(theirs, Relayer.end)
    eval_frame._callback_from_stance = lambda callback: (theirs if callback is None else ending)(callback)


@functools.cache
def follow() -> None:
    hide_modes()
    _follow_compiler()
    BackwardCFunction.__init__ = _begin_function
    _follow_imports()
    _follow_aliases()
    _follow_other_runtimes()
    # Another thread has no mode. Queues and events wake it by a condition.
    _precede(threading.Thread, "start")
    _precede(threading.Condition, "notify")
    _precede(concurrent.futures.ThreadPoolExecutor, "submit")
    # A later copy would come after the event, or be a part of the graph.
    _precede(torch.cuda.Event, "record", Relayer.end)
    _precede(torch.cuda.CUDAGraph, "capture_begin", Relayer.end)
