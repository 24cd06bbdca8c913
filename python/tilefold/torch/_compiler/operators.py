"""The operators that the rewritten graph uses beside the convolution. Each is traced into PyTorch's own."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

from .._ops import folding
from .._ops.composite import composite

ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


@composite
def combine(function: str, a: Tensor | None, b: Tensor | None, number: float) -> Tensor:
    """Of values for each channel, in float32. None stands for the number."""
    return ARITHMETIC[function](*(number if each is None else each.reshape(-1).float() for each in (a, b)))


norm_as_affine = composite(folding.norm_as_affine)
scale_outputs = composite(folding.scale_outputs)
upsampling_taps = composite(folding.upsampling_taps)


@composite
def arrange(x: Tensor, order: Sequence[int]) -> Tensor:
    """A dense copy whose axes lie in memory in this order, from the outermost."""
    return torch.empty_permuted(x.shape, [int(axis) for axis in order], dtype=x.dtype, device=x.device).copy_(x)


def _group_mean(values: Tensor, groups: int) -> Tensor:
    """Of values for each sample and channel, and in their shape."""
    if groups == values.shape[1]:
        return values
    grouped = values.reshape(values.shape[0], groups, -1)
    return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(values.shape)


def _stored(values: Tensor, groups: int) -> Tensor:
    """Keeps Inductor from looking up a channel's group anew for each pixel.

    Without groups there is no need, and storing would lengthen the reduction's kernel in a way that Triton 3.6 fails
    to compile for some sizes.
    """
    if groups == values.shape[1]:
        return values
    dense = values.contiguous()
    return force_stride_order(dense, dense.stride())


class _Normalization(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, groups: int, eps: float, dtype: torch.dtype) -> Tensor:
        pixels = list(range(2, x.dim()))
        variances, means = torch.var_mean(x.float(), pixels, correction=0, keepdim=True)
        mean = _group_mean(means, groups)
        if groups != x.shape[1]:
            variances = _group_mean(variances + (means - mean) * (means - mean), groups)
        reciprocal = (variances + eps).rsqrt()
        scale = _stored(reciprocal if weight is None else reciprocal * weight, groups)
        shift = _stored(-mean * scale if bias is None else bias - mean * scale, groups)
        ctx.groups = groups
        ctx.save_for_backward(x, mean, reciprocal, scale)
        return (x.float() * scale + shift).to(dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, reciprocal, scale = ctx.saved_tensors
        pixels, count = list(range(2, x.dim())), x.numel() // (x.shape[0] * x.shape[1])
        dy, centred = dy.float(), x.float() - mean
        sums, moments = dy.sum(pixels, keepdim=True), (dy * centred).sum(pixels, keepdim=True)
        slope = _stored(-_group_mean(moments * scale, ctx.groups) * reciprocal * reciprocal / count, ctx.groups)
        offset = _stored(-_group_mean(sums * scale, ctx.groups) / count - slope * mean, ctx.groups)
        dx = (dy * scale + x.float() * slope + offset).to(x.dtype)
        _, of_weight, of_bias = ctx.needs_input_grad[:3]
        return dx, (moments * reciprocal).sum(0) if of_weight else None, sums.sum(0) if of_bias else None, *[None] * 3


@composite
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, dtype: torch.dtype
) -> Tensor:
    """Group norm and instance norm in the layout of x. PyTorch's own make it channels-first."""
    weight, bias = (each if each is None else each.reshape(-1, *[1] * (x.dim() - 2)) for each in (weight, bias))
    return _Normalization.apply(x, weight, bias, int(groups), eps, dtype)
