"""Acts before those calls into PyTorch, and into Python's threads, that no function mode sees."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Action = Callable[..., None]  # takes the call's arguments

_STATIC = ("__new__", "_make_subclass")


def preceded(theirs: Any, actions: list[Action]) -> Any:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for action in actions:
                action(*args, **kwargs)
        return theirs(*args, **kwargs)

    return call


@functools.cache
def _actions_before(owner: Any, name: str) -> list[Action]:
    actions: list[Action] = []
    if theirs := getattr(owner, name, None):
        call = preceded(theirs, actions)
        setattr(owner, name, staticmethod(call) if name in _STATIC else call)
    return actions


@functools.cache
def precede(owner: Any, name: str, action: Action) -> None:
    """An entry has one wrapper for all actions. Releases and builds of PyTorch differ in which entries they have."""
    _actions_before(owner, name).append(action)


def precede_torchscript(running: Action, tracing: Action) -> None:
    function, method, module = (getattr(torch._C, "Script" + kind, None) for kind in ("Function", "Method", "Module"))
    precede(function, "__call__", running)
    precede(method, "__call__", running)
    precede(torch._C, "_create_function_from_trace", tracing)
    precede(module, "_create_method_from_trace", tracing)


@functools.cache
def precede_compiled(eval_frame: Any, action: Callable[[], None]) -> None:
    """Each call of a compiled function asks for its callback. `torch.compiler.disable` asks with None."""
    precede(eval_frame, "_callback_from_stance", lambda callback: None if callback is None else action())
