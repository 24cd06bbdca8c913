"""The norms of a model that was converted to channels-last.

On CUDA, PyTorch's group norm and instance norm make a tensor channels-first, so each activation would be copied twice
between two layers. On the CPU, guard.py says what they must not meet.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.casts import autocast_dtype
from .._ops.norm import normalize
from .._ops.routing import Route, is_direct, route
from .classes import Converted, pytorchs_class
from .guard import for_batch_statistics, for_group_statistics

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_HOMES = {base.__module__ for base in (nn.GroupNorm, *INSTANCE_NORMS)}
_OURS = (Route.DIRECT, Route.PAST_DEVICE_CONTEXT)


def _is_pytorchs(method: Any) -> bool:
    """Not so once a library has patched it, as some do for LoRA."""
    return getattr(method, "__globals__", {}).get("__name__") in _HOMES


def _groups_of(module: Any, x: Tensor) -> int:
    """0 for an instance norm that has running statistics, or whose input is not a batch of its own kind."""
    if isinstance(module, nn.GroupNorm):
        return module.num_groups
    if module.track_running_stats or module.running_mean is not None or not _is_pytorchs(module._apply_instance_norm):
        return 0
    return x.shape[1] if x.dim() == module._get_no_batch_dim() + 1 and x.shape[1] == module.num_features else 0


def _on_kernels(module: Any, x: Tensor) -> Tensor | None:
    weight, bias = module.weight, module.bias
    if not is_direct(x, weight, bias):
        return None
    # Autocast runs group norm in float32, and leaves instance norm alone.
    dtype = torch.float32 if isinstance(module, nn.GroupNorm) and autocast_dtype(x) else x.dtype
    return normalize(x, weight, bias, _groups_of(module, x), module.eps, dtype)


class Norm(Converted):
    """`self` is also a group norm or an instance norm."""

    def forward(self: Any, input: Tensor) -> Tensor:
        theirs = pytorchs_class(self).forward
        ours = route(input, input, None) in _OURS and input.is_cuda and isinstance(self, Norm) and _is_pytorchs(theirs)
        y = _on_kernels(self, input) if ours else None
        return theirs(self, for_group_statistics(input)) if y is None else y


class GroupNorm(Norm):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """For a subclass whose `forward` calls `F.group_norm` itself."""
        if args:
            args = for_group_statistics(args[0]), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class BatchNorm(Converted):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and (self.training or self.running_mean is None):
            args = for_batch_statistics(args[0]), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]
