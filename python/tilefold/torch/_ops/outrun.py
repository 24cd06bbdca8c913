"""The layers that `convert` leaves to PyTorch on a GPU whose fastest instructions tilefold does not use."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_cudnn_enabled, _get_fp32_precision_getter

from ... import _core
from .casts import autocast_dtype

REASON = "it is wide, and cuDNN has faster instructions for such layers on this GPU"
_LEAST_CHANNELS = 64  # of a group, on both sides. With fewer, cuDNN's tiles are mostly padding.


@functools.cache
def intensity_of(device: torch.device) -> float:
    """The FLOPs for each byte of 16-bit tensors, above which a wide layer is outrun."""
    return _core.outrun_intensity(device.index) if device.type == "cuda" else math.inf


def is_outrun(device: torch.device, dtype: torch.dtype, w: torch.Size, stride: Any, groups: int) -> bool:
    """It holds for any size of input, and for either operator. tf32 halves the rate, and doubles the bytes."""
    if (limit := intensity_of(device)) == math.inf or not _get_cudnn_enabled():
        return False
    if dtype is torch.float32 and _get_fp32_precision_getter("cuda", "conv") != "tf32":
        return False
    steps = (stride,) if isinstance(stride, int) else stride
    # A pixel of the coarser tensor has w[0] channels, and stands for this many pixels of the finer one.
    pixels = math.prod(steps) if len(steps) > 1 else steps[0] ** (len(w) - 2)
    elements = w[0] + w[1] * groups * pixels
    return bool(min(w[0] // groups, w[1]) >= _LEAST_CHANNELS and math.prod(w) > limit * elements)


def outruns_layer(layer: Any, x: Tensor, w: Tensor) -> bool:
    if intensity_of(device := w.device) == math.inf:
        return False
    return is_outrun(device, autocast_dtype(x) or x.dtype, w.shape, layer.stride, layer.groups)
