"""A layer's tensors, tilefold's and PyTorch's calls on them, and the check of an output."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tilefold
from tilefold._core import Plan

from .results import Row
from .suite import Config, Layer


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: Any, channels_last: bool) -> Tensor:
    """In any rank, and with strides that PyTorch takes for channels-last even where there is one channel."""
    if not channels_last:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty((shape[0], *shape[2:], shape[1]), dtype=dtype, device=device).movedim(-1, 1)


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    return empty(tuple(tensor.shape), tensor.dtype, tensor.device, channels_last).copy_(tensor)


class Operands:
    """Seeded weights and inputs, scaled so that outputs are of order 1. They depend only on the stored type."""

    def __init__(self, layer: Layer, dtype: str, device: str) -> None:
        self.layer, self.dtype, self.device = layer, getattr(torch, dtype), device
        self._generator = torch.Generator(device).manual_seed(0)
        terms = max(layer.flops / 2 / math.prod(layer.y), 1)
        self.w = self.random(layer.w, terms**-0.5)
        self.bias = self.random(layer.y[1:2], 0.5)

    def random(self, shape: tuple[int, ...], deviation: float) -> Tensor:
        return empty(shape, self.dtype, self.device, False).normal_(0, deviation, generator=self._generator)

    def input(self, channels_last: bool, index: int = 0) -> Tensor:
        self._generator.manual_seed(1 + index)
        return arranged(self.random(self.layer.x, 1), channels_last)

    def output(self, channels_last: bool) -> Tensor:
        return empty(self.layer.y, self.dtype, self.device, channels_last)

    def bare_reference(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The convolution alone, by PyTorch at this precision and without autotuning."""
        cudnn_flags(autotune=False, tf32=False)
        return pytorch_call(self.layer, self.w.to(dtype), False)(x.to(dtype).contiguous())

    def with_epilogue(self, bare: Tensor) -> Tensor:
        return (bare + self.bias.to(bare.dtype).view(-1, *[1] * (bare.dim() - 2))).relu_()


def cudnn_flags(autotune: bool, tf32: bool) -> None:
    torch.backends.cudnn.benchmark = autotune
    torch.backends.cudnn.conv.fp32_precision = "tf32" if tf32 else "ieee"


def lifted(tensor: Tensor, channels_last: bool) -> Tensor:
    """PyTorch has no channels-last in 1D, so that runs as 2D of height 1."""
    if tensor.dim() != 3:
        return tensor
    return tensor.movedim(1, -1).unsqueeze(1).movedim(-1, 1) if channels_last else tensor.unsqueeze(2)


def lifted_geometry(layer: Layer) -> tuple[Any, ...]:
    """The arguments of `torch.convolution` after the bias, for `lifted` tensors."""
    one, zero = ((1,), (0,)) if len(layer.x) == 3 else ((), ())
    stride, padding, dilation = one + layer.stride, zero + layer.padding, one + layer.dilation
    return stride, padding, dilation, layer.transposed, zero + layer.output_padding, layer.groups


def pytorch_call(layer: Layer, w: Tensor, channels_last: bool) -> Callable[[Tensor], Tensor]:
    """Any upsampling, and the convolution."""
    flat, rest = w.dim() == 3, lifted_geometry(layer)
    w = arranged(lifted(w, False), channels_last)

    def call(x: Tensor) -> Tensor:
        x = lifted(x, channels_last)
        if layer.upsample:
            x = torch.nn.functional.interpolate(x, scale_factor=(1,) * flat + layer.upsample)
        y = torch.convolution(x, w, None, *rest)
        return y.squeeze(2) if flat else y

    return call


class Ours:
    """tilefold with bias and ReLU, with its weights packed beforehand or on every call."""

    def __init__(self, operands: Operands, config: Config, algorithm: str | None) -> None:
        self.operands, self.config = operands, config
        layer = operands.layer
        self._w = arranged(operands.w, config.channels_last)
        self._options = layer.options | {"activation": "relu", "precision": config.precision, "algorithm": algorithm}
        self._function: Any = tilefold.conv_transpose if layer.transposed else tilefold.conv
        kind: Any = tilefold.ConvTranspose if layer.transposed else tilefold.Conv
        self._layer = kind(self._w, operands.bias, **self._options)

    def prepared(self, x: Tensor, y: Tensor) -> Tensor:
        return self._layer(x, out=y)

    def packing(self, x: Tensor, y: Tensor) -> Tensor:
        return self._function(x, self._w, self.operands.bias, out=y, **self._options)

    def plan(self) -> Plan:
        operands, last = self.operands, self.config.channels_last
        x = empty(operands.layer.x, operands.dtype, operands.device, last)
        return self._layer._plan(x, out=operands.output(last))

    def describe(self, row: Row) -> None:
        plan = self.plan()
        row.algorithm, row.detail, row.workspace_bytes = plan.algorithm, plan.detail, plan.workspace_bytes

    def verify(self, call: Callable[[Tensor, Tensor], Tensor], x: Tensor, expected: Tensor) -> float:
        y = self.operands.output(self.config.channels_last).fill_(math.nan if x.is_floating_point() else -1)
        return check(call(x, y), expected, self.config.bound)


def check(y: Tensor, expected: Tensor, bound: float) -> float:
    """The relative error. Raises if that, or the worst element's, is out of bounds."""
    if y.shape != expected.shape:
        raise ArithmeticError(f"wrong output: shape {tuple(y.shape)}, not {tuple(expected.shape)}")
    difference = expected - y
    norm = torch.linalg.vector_norm
    error = float(norm(difference) / norm(expected).clamp_min(1e-30))
    worst = float(difference.abs_().max() / norm(expected, math.inf).clamp_min(1e-30))
    if not (error <= bound and worst <= 10 * bound):
        raise ArithmeticError(f"wrong output: error {error:.2g} and worst element {worst:.2g}, for a bound of {bound}")
    return error
