"""A layer's gradients by tilefold and by `aten.convolution_backward`. Both allocate their results on every call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tilefold._core import BackwardPlan, backward, plan_backward
from tilefold._frameworks.torch import TORCH
from tilefold._options import make_options

from .operands import Operands, arranged, check, cudnn_flags, empty, lifted, lifted_geometry
from .results import Row
from .suite import PASSES, Config, Layer

Gradients = Callable[[Tensor, Tensor], list[Tensor]]  # from x and dy


def inputs_of(operands: Operands, channels_last: bool, index: int = 0) -> tuple[Tensor, Tensor]:
    """x and dy, scaled so that dw is within the range of float16."""
    x, layer = operands.input(channels_last, index), operands.layer
    terms = layer.flops / 2 / math.prod(layer.w)
    return x, arranged(operands.random(layer.y, terms**-0.25), channels_last)


def pytorch_gradients(layer: Layer, w: Tensor, config: Config, channels_last: bool) -> Gradients:
    flat, rest = w.dim() == 3, (*lifted_geometry(layer), (*PASSES[config.step], False))
    w = arranged(lifted(w, False), channels_last)

    def call(x: Tensor, dy: Tensor) -> list[Tensor]:
        x, dy = lifted(x, channels_last), lifted(dy, channels_last)
        results = torch.ops.aten.convolution_backward.default(dy, x, w, None, *rest)
        wanted = [each for each, asked in zip(results[:2], PASSES[config.step], strict=True) if asked]
        return [each.squeeze(2) for each in wanted] if flat else wanted

    return call


def reference(operands: Operands, config: Config, x: Tensor, dy: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """By PyTorch at this precision, without autotuning."""
    cudnn_flags(autotune=False, tf32=False)
    call = pytorch_gradients(operands.layer, operands.w.to(dtype), config, False)
    return call(x.to(dtype).contiguous(), dy.to(dtype).contiguous())


def check_all(gradients: list[Tensor], expected: list[Tensor], bound: float) -> float:
    return max(check(got, wanted, bound) for got, wanted in zip(gradients, expected, strict=True))


class OurGradients:
    """The weights are packed on every call, as they must be in training."""

    def __init__(self, operands: Operands, config: Config, algorithm: str | None) -> None:
        self.operands, self.config = operands, config
        layer = operands.layer
        self._w = arranged(operands.w, config.channels_last)
        self._wanted = (*PASSES[config.step], False, False)
        self._options = make_options(
            layer.transposed, **layer.geometry, precision=config.precision, algorithm=algorithm
        )

    def __call__(self, x: Tensor, dy: Tensor) -> list[Tensor]:
        results = backward(self._options, TORCH, x, self._w, dy, self._wanted, channels_last=self.config.channels_last)
        return [each for each in results if each is not None]

    def plan(self) -> BackwardPlan:
        operands, last = self.operands, self.config.channels_last
        x, dy = (empty(shape, operands.dtype, operands.device, last) for shape in (operands.layer.x, operands.layer.y))
        return plan_backward(self._options, TORCH, x, self._w, dy, self._wanted, channels_last=last)

    def describe(self, row: Row) -> None:
        plan = self.plan()
        names, details = zip(*filter(None, (plan.input_gradient, plan.weight_gradient)), strict=True)
        row.algorithm, row.detail, row.workspace_bytes = " + ".join(names), "; ".join(details), plan.workspace_bytes
