"""A layer and the calls around it as a graph of the library's, so that its fusion rules can say what a block takes.

The graph is never run, and its shapes stand in for the real ones, which may be symbolic. They keep what the rules go
by: which operands have a value for each channel, and what each axis is padded or repeated by.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ... import _core
from ..._core import Edge, Function, NodeType
from ..._options import make_options
from .._capture.meta import NODE_TYPES, dense_strides
from . import operators
from .nodes import arguments, first_argument, hint, is_constant, is_in_place, name_of, plain_name, same_shape, value_of

_ARITHMETIC = {"add": Function.add, "sub": Function.subtract, "mul": Function.multiply, "div": Function.divide}
_CHANNELS = 2
_EXACT_FACTORS = range(1, 9)  # for these, PyTorch's float32 reciprocal of the factor picks the right pixel


def activation_of(node: fx.Node) -> tuple[Any, ...] | None:
    name = plain_name(node)
    if name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish"):
        return (name,)
    if name == "gelu":
        return (name,) if arguments(node, "input", approximate="none")["approximate"] == "none" else None
    if name == "leaky_relu":
        slope = arguments(node, "input", negative_slope=0.01)["negative_slope"]
        return (name, float(slope)) if is_constant(slope) else None
    if name == "hardtanh":
        given = arguments(node, "input", min_val=-1.0, max_val=1.0)
        bounds = given["min_val"], given["max_val"]
        return ("relu6",) if bounds == (0, 6) else ("clamp", *map(float, bounds)) if is_constant(bounds) else None
    return None


def may_follow(node: fx.Node) -> bool:
    """Whether a sketch has words for this kind of call after a layer."""
    return bool(activation_of(node)) or plain_name(node) in (*_ARITHMETIC, "batch_norm")


def may_lead(node: fx.Node) -> bool:
    return bool(activation_of(node)) or name_of(node) in ("pad", "interpolate")


def _whole_factors(node: fx.Node) -> list[int]:
    """Of nearest upsampling. The list is empty if the call is anything else."""
    given = arguments(node, "input", size=None, scale_factor=None, mode="nearest")
    small, large = given["input"].meta["example_value"].shape[2:], node.meta["example_value"].shape[2:]
    factors = [hint(after) // max(hint(before), 1) for before, after in zip(small, large, strict=True)]
    if (scales := given["scale_factor"]) is None:
        whole = same_shape(large, [extent * factor for extent, factor in zip(small, factors, strict=True)])
    else:
        whole = factors == (list(scales) if isinstance(scales, (list, tuple)) else [scales] * len(factors))
    exact = whole and all(factor in _EXACT_FACTORS for factor in factors)
    return factors if exact and given["mode"] in ("nearest", "nearest-exact") else []


class Sketch:
    """Each method that describes a call raises ValueError if the graph has no words for it."""

    def __init__(self, layer: fx.Node) -> None:
        self.layer, self.given, self.y = layer, layer.kwargs, layer.meta["example_value"]
        self.graph, self.dtype = _core.Graph(), NODE_TYPES[self.y.dtype]
        self.makers: dict[int, Callable[[], Any]] = {}  # of the FX nodes that the inputs stand for
        self.rank = len(self.given["stride"])
        extent = 2 + sum(self.given["padding"]) + sum(self.given["padding_end"])
        self.x = self._input([1, _CHANNELS, *[extent] * self.rank], self.dtype)

    def _input(self, shape: Any, dtype: NodeType, make: Any = None) -> int:
        node = self.graph.input(dtype, shape, dense_strides(shape), 16)
        self.makers[node] = make
        return node

    def _vector(self, make: Callable[[], Any]) -> int:
        return self._input([_CHANNELS, *[1] * self.rank], NodeType.float32, make)

    def _convolve(self, x: int) -> int:
        given = self.given
        padding = list(zip(given["padding"], given["padding_end"], strict=True))
        options = make_options(given["transposed"], given["stride"], padding, given["dilation"])
        w = self._input([_CHANNELS, _CHANNELS, *[1] * self.rank], self.dtype)
        bias = given["bias"] and self._input([_CHANNELS], NodeType.float32, lambda: given["bias"])
        return self.graph.convolve(options, x, w, bias, self.dtype)

    def _activate(self, x: int, kind: str, alpha: float = 0, beta: float = 0) -> int:
        return self.graph.activate(x, kind, alpha, beta, self.dtype)

    def _operand(self, operand: Any, like: int) -> int:
        if type(operand) in (int, float) and math.isfinite(operand):
            return self.graph.constant(operand)
        value, vector = value_of(operand), [1, self.y.shape[1], *[1] * self.rank]
        if value is not None and value.dtype in NODE_TYPES:
            if same_shape(value.shape, vector) or same_shape(value.shape, vector[1:]):
                return self._vector(lambda: operand)
            if same_shape(value.shape, self.y.shape):  # the backward pass has no sum for a residual that broadcasts
                return self._input(self.graph.shape(like), NODE_TYPES[value.dtype], lambda: operand)
        raise ValueError

    def _batch_norm(self, x: int, node: fx.Node) -> int:
        names = ("running_mean", "running_var")
        norm = arguments(node, "input", *names, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5)
        if norm["training"] is not False:
            raise ValueError
        call, given = node.graph.call_function, tuple(norm[key] for key in (*names, "weight", "bias", "eps"))
        pair = functools.cache(lambda: call(operators.norm_as_affine, given))
        for i, function in enumerate((Function.multiply, Function.add)):
            vector = self._vector(functools.partial(lambda i: call(operator.getitem, (pair(), i)), i))
            x = self.graph.apply(function, [x, vector], self.dtype)
        return x

    def _follow(self, x: int, source: fx.Node, node: fx.Node) -> int:
        if activation := activation_of(node):
            return self._activate(x, *activation)
        if node.target is torch.nn.functional.batch_norm and first_argument(node) is source:
            return self._batch_norm(x, node)
        function = _ARITHMETIC.get(plain_name(node))
        if function is None or node.kwargs or len(node.args) != 2 or node.args[0] is node.args[1]:
            raise ValueError
        if is_in_place(node) and node.args[0] is not source:
            raise ValueError
        operands = [x if each is source else self._operand(each, x) for each in node.args]
        return self.graph.apply(function, operands, self.dtype)

    def _lead(self, x: int, node: fx.Node) -> int:
        if activation := activation_of(node):
            return self._activate(x, *activation)
        if name_of(node) == "interpolate" and (factors := _whole_factors(node)):
            for axis, factor in enumerate(factors, 2):
                x = self.graph.remap(x, axis, self.graph.shape(x)[axis] * factor, (1, 0, factor), Edge.replicate)
            return x
        given = arguments(node, "input", "pad", mode="constant", value=None)
        if name_of(node) != "pad" or not is_constant((given["pad"], given["value"])):
            raise ValueError
        sides, edge = given["pad"], getattr(Edge, given["mode"])
        for i in range(0, len(sides), 2):
            x = self.graph.pad(x, self.rank + 1 - i // 2, sides[i], sides[i + 1], edge, given["value"] or 0)
        return x

    def ask_after(self, followers: list[fx.Node]) -> _core.Block | None:
        """Each call is the only user of the one before. None unless the block takes them all."""
        x = self._convolve(self.x)
        try:
            for source, node in zip([self.layer, *followers], followers, strict=False):
                x = self._follow(x, source, node)
        except ValueError:
            return None
        self.graph, blocks = self.graph.fuse([x])
        return blocks[x]

    def ask_before(self, leaders: list[fx.Node], stored: bool, wanted: set[fx.Node]) -> _core.Block | None:
        """Each call is the input of the one before. None unless the block takes them all.

        `stored` says whether the farthest one's input lies in memory anyway, and `wanted` has the calls whose values
        are needed by more than convolutions.
        """
        x = source = self.x if stored else self.graph.apply(Function.copy, [self.x], self.dtype)
        outputs = []
        try:
            for node in reversed(leaders):
                x = self._lead(x, node)
                outputs += [x] * (node in wanted)
            y = self._convolve(x)
        except ValueError:
            return None
        block = self.graph.fuse([y, *outputs])[1][y]
        return block if block and block.x == source else None

    def is_number(self, node: int) -> bool:
        """Whether a block's bias or scale is made of no tensor at all."""
        return node not in self.makers and all(map(self.is_number, self.graph.term(node)[1]))

    def emit(self, node: int | None) -> Any:
        """The FX node, or the number, for an operand of the block."""
        if node is None or node in self.makers:
            return None if node is None else self.makers[node]()
        function, args, number = self.graph.term(node)
        if function is None:  # a constant, or a view of one value for each channel
            return self.emit(args[0]) if args else number
        a, b = map(self.emit, args)
        if isinstance(a, float) and isinstance(b, float):
            return operators.ARITHMETIC[function.name](a, b)
        tensors = [None if isinstance(each, float) else each for each in (a, b)]
        number = next((each for each in (a, b) if isinstance(each, float)), 0.0)
        return self.layer.graph.call_function(operators.combine, (function.name, *tensors, number))
