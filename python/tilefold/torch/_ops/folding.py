"""Arithmetic on weights that does the work of a layer's neighbours. It is in float32, and autograd can follow it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scale_outputs(w: Tensor, scale: Tensor, transposed: bool, groups: int) -> Tensor:
    """The weights whose output is that of w, times a factor for each channel."""
    if transposed:  # w is [group * input][output]
        scale = scale.reshape(groups, 1, -1).expand(-1, w.shape[0] // groups, -1).reshape(w.shape[0], -1)
    return w.float() * scale.reshape(*scale.shape, *[1] * (w.dim() - scale.dim()))


def norm_as_affine(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The factor and the term, for each channel, of a batch norm with fixed statistics."""
    scale = (variance.float() + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean.float() * scale
    return scale, shift if bias is None else shift + bias


def upsampling_taps(w: Tensor, factors: Sequence[int], groups: int) -> Tensor:
    """The weights of the transposed convolution, of stride `factors`, that equals nearest upsampling and then w.

    An input pixel stands for `factor` equal ones, so each of its taps is the sum of that many adjacent taps of w.
    """
    taps = w.float().flip(list(range(2, w.dim())))
    for later_axes, factor in enumerate(reversed(factors)):
        shifted = [torch.constant_pad_nd(taps, [0, 0] * later_axes + [i, factor - 1 - i]) for i in range(factor)]
        taps = sum(shifted[1:], shifted[0])
    return taps.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()
