"""The derivatives of a call, of any order.

An ordinary backward pass is one native call. When it is itself recorded, for a second derivative or by a compiler, the
activation's gradient is left to PyTorch's operators. What remains is linear in each of x, w and dy, so its derivatives
are convolutions and their gradients again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._frameworks.torch import is_tracked
from ..._options import parse_activation
from . import kernels, registered, standard
from .recipe import Recipe, Wanted
from .routing import is_direct, is_traced

aten = torch.ops.aten

# From dy, y and the activation's parameters. The others need the value before the activation; so does clamp, whose
# bounds y may hold only rounded.
_GRADIENTS_FROM_OUTPUT = {
    "relu": lambda dy, y: aten.threshold_backward(dy, y, 0),
    "relu6": lambda dy, y: aten.hardtanh_backward(dy, y, 0, 6),
    "leaky_relu": lambda dy, y, slope: aten.leaky_relu_backward(dy, y, slope, False),
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
}


def _forward(x: Tensor, w: Tensor, bias: Any, residual: Any, recipe: Recipe, traced: bool) -> Tensor | None:
    return (registered.forward if traced else kernels.forward)(x, w, bias, residual, recipe)


def _backward(dy: Tensor, x: Tensor, w: Tensor, recipe: Recipe, wanted: Wanted) -> Any:
    """Of the bare convolution."""
    if not any(wanted):
        return None, None, None
    if is_direct(dy, x, w):
        gradients = kernels.backward(dy, x, w, None, recipe, wanted)
    else:
        gradients = is_traced(dy, x, w) and registered.backward(dy, x, w, recipe, wanted)
    return gradients or standard.gradients(dy, x, w, recipe.geometry, wanted)


class _Convolution(Function):
    """w may be float32 where x has 16 bits, and so is its gradient then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, residual: Any, recipe: Recipe, traced: bool) -> Any:
        needs = ctx.needs_input_grad
        wanted = (needs[0], w.dtype if needs[1] else None, bias.dtype if needs[2] else None)
        # As under PyTorch's autocast, the backward pass reads a rounded copy, so an optimiser may step before it.
        seen = w if w.dtype is x.dtype else w.to(x.dtype)
        y = _forward(x, seen, bias, residual, recipe, traced)
        if y is None:
            return None
        if not traced and x.is_cuda:
            kernels.expect_backward(x, seen, y, recipe, wanted)
        ctx.call = recipe, wanted, needs[3], None if seen is w else w
        ctx.save_for_backward(x, seen, y if recipe.activation else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w, y = ctx.saved_tensors
        recipe, wanted, of_residual, unrounded = ctx.call
        recorded = torch.is_grad_enabled()
        fused = not (recorded or of_residual) and is_direct(dy, x, w, y)
        if fused and (gradients := kernels.backward(dy, x, w, y, recipe, wanted)):
            return *gradients, None, None, None
        if recipe.activation:
            name, *parameters = recipe.activation
            dy = _GRADIENTS_FROM_OUTPUT[name](dy, y, *parameters)
        if recipe.output_scale != 1:
            dy = dy * recipe.output_scale
        linear = Recipe(recipe.geometry, None, recipe.channels_last)
        if not recorded:
            gradients = _backward(dy, x, w, linear, wanted)
        else:
            if wanted[1] and not _is_awaited(ctx.next_functions[1][0]):  # as in a gradient penalty
                wanted = (wanted[0], None, wanted[2])
            w = w if unrounded is None else _Copy.apply(unrounded, w)
            gradients = _recorded_backward(dy, x, w, linear, wanted)
        return *gradients, dy if of_residual else None, None, None


class _Copy(Function):
    """An earlier copy of w, which passes its gradient to w."""

    @staticmethod
    def forward(w: Tensor, copy: Tensor) -> Tensor:
        return copy.to(w.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    generate_vmap_rule = True


def _is_awaited(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that torch.autograd.grad was asked for
        return True


class _Gradients(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, recipe: Recipe, wanted: Wanted) -> Any:
        ctx.recipe = recipe
        ctx.save_for_backward(dy, x, w)
        ctx.set_materialize_grads(False)
        return tuple(_backward(dy, x, w, recipe, wanted))

    @staticmethod
    def backward(ctx: Any, of_dx: Tensor | None, of_dw: Tensor | None, of_dbias: Tensor | None) -> Any:
        dy, x, w = ctx.saved_tensors
        needs, of_dy = ctx.needs_input_grad, None
        if needs[0]:
            for left, right in ((of_dx, w), (x, of_dw)):
                if left is not None and right is not None:
                    of_dy, of_dbias = _recorded_forward(left, right, of_dbias, of_dy, ctx.recipe), None
            if of_dbias is not None:
                of_dy = of_dbias.to(dy.dtype).reshape(-1, *[1] * (dy.dim() - 2)).expand_as(dy)
        # The gradient of x is dx with of_dw for weights, and that of w is dw with of_dx for an input.
        wanted = (needs[1] and of_dw is not None, w.dtype if needs[2] and of_dx is not None else None, None)
        x, w = x if of_dx is None else of_dx, w if of_dw is None else of_dw
        return of_dy, *_recorded_backward(dy, x, w, ctx.recipe, wanted)[:2], None, None


def _recorded_backward(dy: Tensor, x: Tensor, w: Tensor, recipe: Recipe, wanted: Wanted) -> Any:
    if not any(wanted):
        return None, None, None
    if is_direct(dy, x, w):
        return _Gradients.apply(dy, x, w, recipe, wanted)
    return standard.gradients(dy, x, w, recipe.geometry, wanted)


def _recorded_forward(x: Tensor, w: Tensor, bias: Any, residual: Any, recipe: Recipe) -> Tensor:
    y = convolve(x, w, bias, residual, recipe, False) if is_direct(x, w, bias, residual) else None
    return standard.convolve(x, w, bias, residual, recipe) if y is None else y


# Function.apply first spends microseconds on torch.func, whose transforms never get here.
_record = super(Function, _Convolution).apply


def convolve(x: Tensor, w: Tensor, bias: Any, residual: Any, recipe: Recipe, traced: bool) -> Any:
    """x is batched. Gives None for a call that is left to PyTorch, which a traced one never is."""
    if not is_tracked((x, w, bias, residual)):
        return _forward(x, w, bias, residual, recipe, traced)
    if recipe.input_activation:
        x, recipe = standard.activate(x, recipe.input_activation), recipe._replace(input_activation=None)
    if recipe.activation is None:
        return _record(x, w, bias, residual, recipe, traced)
    activation: Any = parse_activation(recipe.activation, "activation")
    if activation[0] in _GRADIENTS_FROM_OUTPUT and min(activation[1:], default=0) >= 0:
        return _record(x, w, bias, residual, recipe._replace(activation=activation), traced)
    y = _record(x, w, bias, residual, recipe._replace(activation=None), traced)
    return y if y is None else standard.activate(y, activation)
