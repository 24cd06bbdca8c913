"""The norms of a model that was converted to channels-last.

On CUDA, PyTorch's group norm and instance norm make a tensor channels-first, so each activation would be copied twice
between two layers. On the CPU, its channels-last kernels lose accuracy at a large mean, so they must not meet one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.casts import autocast_dtype
from .._ops.norm import normalize
from .._ops.routing import Bystander, Route, is_direct, route
from .classes import Converted, pytorchs_class

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_HOMES = {base.__module__ for base in (nn.GroupNorm, *INSTANCE_NORMS)}
_GROUP_NORMS = (F.group_norm, torch.group_norm)
_BATCH_NORMS = (F.batch_norm, torch.batch_norm, torch.native_batch_norm)
_TRAINING = 5  # its place among the arguments of each of those
_OURS = (Route.DIRECT, Route.PAST_DEVICE_CONTEXT)

# Channels-last batch norm sums in float32, and is off by about 1e-6 of a channel's mean.
_LARGEST_MEAN_IN_DEVIATIONS = 8
_SAMPLED_PIXELS = 256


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


def _is_on_cpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.layout is torch.strided


class Norm(Converted):
    """`self` is also a group norm or an instance norm."""

    def forward(self: Any, input: Tensor) -> Tensor:
        theirs = pytorchs_class(self).forward
        ours = route(input, input, None) in _OURS and input.is_cuda and isinstance(self, Norm) and _is_pytorchs(theirs)
        y = _on_kernels(self, input) if ours else None
        return theirs(self, input.contiguous() if _is_on_cpu(input) else input) if y is None else y


class GroupNorm(Norm):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """For a subclass whose `forward` calls `F.group_norm` itself."""
        if args and _is_on_cpu(args[0]):
            args = args[0].contiguous(), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def _has_large_mean(x: Tensor) -> bool:
    """Judged by a sample of the pixels. Where that cannot be read, it may have one."""
    if not is_direct(x):
        return not torch.compiler.is_compiling()
    pixels = x.detach().movedim(1, -1).flatten(0, -2)
    deviation, mean = torch.std_mean(pixels[:: len(pixels) // _SAMPLED_PIXELS | 1].float(), 0, correction=0)
    return bool((mean.abs() > _LARGEST_MEAN_IN_DEVIATIONS * deviation).any())


def _for_batch_statistics(x: Any) -> Any:
    return x.contiguous() if _is_on_cpu(x) and x.dim() > 2 and not x.is_contiguous() and _has_large_mean(x) else x


class BatchNorm(Converted):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and (self.training or self.running_mean is None):
            args = _for_batch_statistics(args[0]), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class Guard(Bystander):
    """Does the same for the norms that a model calls as functions. Beneath a record, it sees what that passes on."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _GROUP_NORMS or function in _BATCH_NORMS:
            x = args[0] if args else kwargs.get("input")
            if function in _GROUP_NORMS:
                x = x.contiguous() if _is_on_cpu(x) else x
            elif args[_TRAINING] if len(args) > _TRAINING else kwargs.get("training"):
                x = _for_batch_statistics(x)
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"input": x})
        return function(*args, **kwargs)
