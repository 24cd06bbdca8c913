"""On CUDA, PyTorch gave a padded average of a channels-last tensor a wrong gradient until July 2026 (its #188344).

Converted models make such tensors. So on those releases that one call gets channels-first tensors, whoever makes it:
autograd, a checkpoint or compiled code.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

DEVICES = {"cuda"}
_BACKWARD = torch.ops.aten.avg_pool2d_backward.default
# Every call passes this key on its way to a device's kernel, and PyTorch has nothing there for this operator.
_KEY = torch._C.DispatchKey.BackendSelect
_LATER_KEYS = torch._C._dispatch_keyset_full_after(_KEY)
_library = torch.library.Library("aten", "IMPL")


def _backward(keys: Any, dy: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, *rest: Any) -> Tensor:
    keys &= _LATER_KEYS
    if not (x.device.type in DEVICES and any(padding) and suggest_memory_format(x) is torch.channels_last):
        return _BACKWARD.redispatch(keys, dy, x, kernel, stride, padding, *rest)
    dx = _BACKWARD.redispatch(keys, dy.contiguous(), x.new_empty(x.shape), kernel, stride, padding, *rest)
    return dx.to(memory_format=torch.channels_last)


@functools.cache
def mend() -> None:
    _library.impl(_BACKWARD, _backward, _KEY.name, with_keyset=True)


if torch.version.cuda and torch.__version__ < "2.15":
    mend()
