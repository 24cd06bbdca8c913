"""Arithmetic and activations. Each is a formula, which serves all of its spellings, in place too."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .... import _core
from ..meta import NODE_TYPES, pointwise_strides
from ..operation import Arg, Builder, Operation, named, need, rule

Fn = _core.Function


class Terms:
    """Builds one call's formula. Its nodes take the result's type, which only matters where one is stored."""

    def __init__(self, builder: Builder, dtype: torch.dtype) -> None:
        self.graph, self.type = builder.graph, NODE_TYPES[dtype]

    def node(self, value: Any) -> int:
        if isinstance(value, (Arg, Term)):
            return value.node
        need(type(value) in (int, float) and (abs(value) <= torch.finfo().max or not math.isfinite(value)))
        return self.graph.constant(value)

    def __call__(self, function: Any, *args: Any, last: bool = False) -> "Term":
        nodes = [self.node(each) for each in args]
        return Term(self.graph.apply(function, nodes, self.type if last else _core.NodeType.float32))

    def activate(self, x: Any, kind: str, alpha: Any = 0.0, beta: Any = 0.0, last: bool = True) -> "Term":
        need(type(alpha) in (int, float) and type(beta) in (int, float))
        return Term(self.graph.activate(x.node, kind, alpha, beta, self.type if last else _core.NodeType.float32))


class Term:
    def __init__(self, node: int) -> None:
        self.node = node


Formula = Callable[..., Term]


def _result_type(builder: Builder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    if builder.autocast:

        def small(value: Any) -> Any:
            if not isinstance(value, Arg):
                return value
            return torch.empty((1,) * value.rank, dtype=value.dtype, device=builder.device)

        return function(*map(small, args), **{name: small(value) for name, value in kwargs.items()}).dtype
    deciding = [each for each in builder.args if each.rank] or builder.args
    return functools.reduce(torch.promote_types, (each.dtype for each in deciding))


def _translate(
    function: Any, formula: Formula, in_place: bool, flipped: bool, b: Builder, *args: Any, **kwargs: Any
) -> Operation:
    need(args and isinstance(args[0], Arg))
    x, in_place = args[0], kwargs.pop("inplace", False) or in_place
    dtype = _result_type(b, function, args, kwargs)
    term = formula(Terms(b, dtype), *args, **kwargs)
    shape = b.graph.shape(term.node)
    if in_place:
        need(shape == x.shape)
        return Operation(b.graph, b.graph.cast(term.node, NODE_TYPES[x.dtype]), x.meta, target=True)
    operands = [each.meta for each in (reversed(b.args) if flipped else b.args)]
    has_number = formula in _TAKE_NUMBERS_AS_TENSORS and len(operands) == 1
    return b.result(term.node, dtype, pointwise_strides(shape, operands, has_number))


def formula(*names: str, flipped: bool = False) -> Callable[[Formula], Formula]:
    """`flipped` says that PyTorch's kernel takes the operands in the other order, which decides the layout."""

    def register(made: Formula) -> Formula:
        for name in names:
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for spelling, changes in ((name, False), (in_place, True)):
                for function in named(spelling):
                    rule(function)(functools.partial(_translate, function, made, changes, flipped))
        return made

    return register


@formula("add", "__add__", "__radd__")
def _add(t: Terms, x: Arg, other: Any, *, alpha: Any = 1) -> Term:
    return t(Fn.add, x, other if alpha == 1 else t(Fn.multiply, other, alpha), last=True)


@formula("sub", "subtract", "__sub__")
def _subtract(t: Terms, x: Arg, other: Any, *, alpha: Any = 1) -> Term:
    return t(Fn.subtract, x, other if alpha == 1 else t(Fn.multiply, other, alpha), last=True)


@formula("rsub", "__rsub__", flipped=True)
def _subtract_from(t: Terms, x: Arg, other: Any) -> Term:
    return t(Fn.subtract, other, x, last=True)


@formula("mul", "multiply", "__mul__", "__rmul__")
def _multiply(t: Terms, x: Arg, other: Any) -> Term:
    return t(Fn.multiply, x, other, last=True)


@formula("div", "divide", "true_divide", "__truediv__")
def _divide(t: Terms, x: Arg, other: Any, *, rounding_mode: Any = None) -> Term:
    need(rounding_mode is None)
    return t(Fn.divide, x, other, last=True)


@formula("reciprocal")
def _reciprocal(t: Terms, x: Arg) -> Term:
    return t(Fn.divide, 1, x, last=True)


@formula("__rtruediv__", "__rdiv__")
def _divide_into(t: Terms, x: Arg, other: Any) -> Term:
    return t(Fn.divide, other, x, last=True)


_TAKE_NUMBERS_AS_TENSORS = (_add, _subtract, _subtract_from, _multiply, _divide, _divide_into)


@formula("neg", "negative", "__neg__")
def _negate(t: Terms, x: Arg) -> Term:
    return t(Fn.multiply, x, -1, last=True)


@formula("square")
def _square(t: Terms, x: Arg) -> Term:
    return t(Fn.multiply, x, x, last=True)


@formula("pow", "__pow__")
def _power(t: Terms, x: Arg, exponent: Any) -> Term:
    need(exponent in (2, 3, 0.5, -0.5, -1, -2))
    if exponent in (0.5, -0.5):
        return t(Fn.sqrt if exponent > 0 else Fn.rsqrt, x, last=True)
    if exponent < 0:
        return t(Fn.divide, 1, x if exponent == -1 else t(Fn.multiply, x, x), last=True)
    return t(Fn.multiply, x if exponent == 2 else t(Fn.multiply, x, x), x, last=True)


@formula("addcmul")
def _add_product(t: Terms, x: Arg, tensor1: Arg, tensor2: Arg, *, value: Any = 1) -> Term:
    need(isinstance(tensor1, Arg) and isinstance(tensor2, Arg))
    return t(Fn.add, x, t(Fn.multiply, t(Fn.multiply, tensor1, value), tensor2), last=True)


def _plain(function: Any, count: int, t: Terms, *args: Any) -> Term:
    need(len(args) == count and all(isinstance(each, Arg) for each in args))
    return t(function, *args, last=True)


def _activation(kind: str, t: Terms, x: Arg) -> Term:
    return t.activate(x, kind)


for _name in ("sqrt", "rsqrt", "exp", "expm1", "log1p", "sin", "cos", "absolute"):
    formula(_name)(functools.partial(_plain, getattr(Fn, _name), 1))
formula("abs", "__abs__")(functools.partial(_plain, Fn.absolute, 1))
for _name in ("minimum", "maximum"):
    formula(_name)(functools.partial(_plain, getattr(Fn, _name), 2))
for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish"):
    formula(_name)(functools.partial(_activation, _name))


@formula("clamp", "clip")
def _clamp(t: Terms, x: Arg, min: Any = None, max: Any = None) -> Term:
    need(min is not None or max is not None)
    need(all(bound is None or abs(bound) <= torch.finfo(x.dtype).max for bound in (min, max)))
    return t.activate(x, "clamp", -math.inf if min is None else min, math.inf if max is None else max)


@formula("clamp_min")
def _at_least(t: Terms, x: Arg, min: Any) -> Term:
    return _clamp(t, x, min)


@formula("clamp_max")
def _at_most(t: Terms, x: Arg, max: Any) -> Term:
    return _clamp(t, x, None, max)


@formula("hardtanh")
def _hardtanh(t: Terms, x: Arg, min_val: Any = -1.0, max_val: Any = 1.0) -> Term:
    return _clamp(t, x, min_val, max_val)


@formula("hardsigmoid")
def _hardsigmoid(t: Terms, x: Arg) -> Term:
    return t(Fn.divide, t.activate(t(Fn.add, x, 3), "relu6", last=False), 6, last=True)


@formula("leaky_relu")
def _leaky_relu(t: Terms, x: Arg, negative_slope: Any = 0.01) -> Term:
    return t.activate(x, "leaky_relu", negative_slope)


@formula("gelu")
def _gelu(t: Terms, x: Arg, *, approximate: str = "none") -> Term:
    if approximate == "none":
        return t.activate(x, "gelu")
    need(approximate == "tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
    factor = 2 * math.sqrt(2 / math.pi)
    inner = t(Fn.multiply, x, t(Fn.add, t(Fn.multiply, t(Fn.multiply, x, x), 0.044715 * factor), factor))
    return t(Fn.multiply, x, t.activate(inner, "sigmoid", last=False), last=True)


@formula("elu")
def _elu(t: Terms, x: Arg, alpha: Any = 1.0) -> Term:
    return t(Fn.if_positive, x, x, t(Fn.multiply, t(Fn.expm1, x), alpha), last=True)


def _soft(t: Terms, x: Any) -> Term:
    return t(Fn.log1p, t(Fn.exp, x))


@formula("softplus")
def _softplus(t: Terms, x: Arg, beta: Any = 1.0, threshold: Any = 20.0) -> Term:
    scaled = t(Fn.multiply, x, beta)
    return t(Fn.if_positive, t(Fn.subtract, scaled, threshold), x, t(Fn.divide, _soft(t, scaled), beta), last=True)


@formula("mish")
def _mish(t: Terms, x: Arg) -> Term:
    return t(Fn.multiply, x, t.activate(_soft(t, x), "tanh", last=False), last=True)


@rule(*named("prelu"))
def _prelu(b: Builder, x: Arg, weight: Arg) -> Operation:
    need(x.rank >= 2 and weight.rank == 1 and weight.shape[0] in (1, x.shape[1]))
    dtype, _ = b.ask(torch.prelu, x, weight)
    t, slopes = Terms(b, dtype), Term(b.graph.per_channel(weight.node, x.rank))
    y = t(Fn.if_positive, x, x, t(Fn.multiply, x, slopes), last=True)
    return b.result(y.node, dtype, pointwise_strides(x.shape, [x.meta]))


@rule(*named("glu"))
def _glu(b: Builder, x: Arg, dim: int = -1) -> Operation:
    axis, t = x.axis(dim), Terms(b, x.dtype)
    half, odd = divmod(x.shape[axis], 2)
    need(not odd)
    first, second = (Term(b.graph.remap(x.node, axis, half, (1, at, 1), _core.Edge.replicate)) for at in (0, half))
    y = t(Fn.multiply, first, t.activate(second, "sigmoid", last=False), last=True)
    part = x.meta._replace(shape=torch.Size(b.graph.shape(y.node)))
    return b.result(y.node, x.dtype, pointwise_strides(part.shape, [part]))
