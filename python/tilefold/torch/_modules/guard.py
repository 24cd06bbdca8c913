"""Keeps a channels-last model from the CPU's channels-last norms, which lose accuracy at a large mean.

A mode sees those that the model calls as functions. It is at work in the call of any module that has code of its
own, in whatever traces such a call, and in the backward pass, where a checkpoint repeats a part of the call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from .._capture.lazy import tensors_in
from .._capture.unseen import hide_modes
from .._ops.routing import Bystander, is_direct

_ATEN = torch.ops.aten
_GROUP_NORMS = (F.group_norm, torch.group_norm, _ATEN.group_norm, _ATEN.group_norm.default)
_BATCH_NORMS = (F.batch_norm, torch.batch_norm, torch.native_batch_norm, _ATEN.batch_norm, _ATEN.batch_norm.default)
_TRAINING = 5  # its place among the arguments of each of those
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)

# Channels-last batch norm sums in float32, and is off by about 1e-6 of a channel's mean.
_LARGEST_MEAN_IN_DEVIATIONS = 8
_SAMPLED_PIXELS = 256


def _is_on_cpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.layout is torch.strided


def for_group_statistics(x: Any) -> Any:
    """torch.fx does not know the device."""
    return x.contiguous() if _is_on_cpu(x) or isinstance(x, torch.fx.Proxy) else x


def _may_have_large_mean(x: Tensor) -> bool:
    """Judged by a sample of the pixels, where that can be read."""
    if not is_direct(x):
        return True
    pixels = x.detach().movedim(1, -1).flatten(0, -2)
    deviation, mean = torch.std_mean(pixels[:: len(pixels) // _SAMPLED_PIXELS | 1].float(), 0, correction=0)
    return bool((mean.abs() > _LARGEST_MEAN_IN_DEVIATIONS * deviation).any())


def for_batch_statistics(x: Any) -> Any:
    is_safe = _is_on_cpu(x) and (x.dim() <= 2 or x.is_contiguous() or not _may_have_large_mean(x))
    return x if is_safe else for_group_statistics(x)


class Guard(Bystander):
    """Beneath a record, it sees what that passes on."""

    def __init__(self, owner: nn.Module | None = None) -> None:
        self.owner, self.has_acted = owner, False
        self.first_node = 0
        if not torch.compiler.is_compiling():
            self.first_node = torch.autograd._get_sequence_nr()
            hide_modes()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        of_groups = function in _GROUP_NORMS
        if of_groups or (
            function in _BATCH_NORMS and (args[_TRAINING] if len(args) > _TRAINING else kwargs.get("training"))
        ):
            given = args[0] if args else kwargs.get("input")
            x = for_group_statistics(given) if of_groups else for_batch_statistics(given)
            if not torch.compiler.is_compiling():
                self.has_acted |= x is not given
            return function(x, *args[1:], **kwargs) if args else function(**{**kwargs, "input": x})
        if function in _BACKWARDS:  # which runs with this mode off
            self.follow_backward(args[:1])
        return function(*args, **kwargs)

    def follow_backward(self, results: Any) -> None:
        """Guards the nodes that were made in its time and lead to these results. Any may repeat a part of the call."""
        if torch.compiler.is_compiling() or not self.has_acted:
            return
        waiting = [each.grad_fn for each in tensors_in((results, getattr(results, "__dict__", None)), [])]
        seen = set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen and node._sequence_nr() >= self.first_node:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                if node.next_functions:  # a leaf's node lasts from call to call
                    node.register_prehook(_guard_node)


def _guard_node(gradients: Any) -> None:
    """Autograd's engine puts the thread's modes back as they were after each node."""
    if not _is_guarded():
        _push_mode(Guard())


def _is_guarded() -> bool:
    return any(type(mode) is Guard for mode in _get_current_function_mode_stack())


def is_needed(module: nn.Module, args: Any, kwargs: Any) -> bool:
    given = tensors_in((args, kwargs), [])
    if (given and given[0].is_cuda) or _is_guarded():
        return False
    first = next(module.parameters(), None)
    return first is None or not first.is_cuda


def guarded(method: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    guard = Guard()
    with guard:
        result = method(module, *args, **kwargs)
    guard.follow_backward(result)
    return result


class Hook:
    """For a module that must keep its class. As its first hook it starts a guard, and as its last it ends that."""

    def __call__(self, module: nn.Module, args: Any, *result: Any) -> None:
        if not result:
            if is_needed(module, args, None):
                _push_mode(Guard(module))
        elif (modes := _get_current_function_mode_stack()) and getattr(modes[-1], "owner", None) is module:
            _pop_mode().follow_backward(result[0])


def attach(module: nn.Module) -> None:
    module.register_forward_pre_hook(Hook(), prepend=True)
    module.register_forward_hook(Hook(), always_call=True)


def detach(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if type(hook) is Hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
