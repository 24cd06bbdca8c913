"""Replaces each convolution by tilefold's operator, and moves its neighbours into it.

A layer takes the calls that follow it for as long as its value has one user, and moves down to their place. It then
takes the calls that lead to it, which stay if they have other users.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._ops.composite import CONVOLVE_SCALED, arguments_for
from .._ops.recipe import Geometry, Recipe
from .._ops.routing import DTYPES
from . import operators
from .nodes import (
    aliases,
    arguments,
    first_argument,
    is_constant,
    is_in_place,
    is_known,
    may_change_after,
    mode_may_change,
    name_of,
    plain_name,
    same_shape,
    value_of,
)

_CONVOLUTIONS = {f"conv{kind}{rank}d": bool(kind) for kind in ("", "_transpose") for rank in (1, 2, 3)}
_PARAMETERS = [argument.name for argument in CONVOLVE_SCALED._schema.arguments]
_LARGEST_UPSAMPLING = 8  # up to here, PyTorch's float32 reciprocal of the factor picks the right pixel

Changes = dict[str, Any] | None


def _convolution(node: fx.Node) -> Changes:
    """The operator's arguments, if it can take this node's place."""
    name, y = name_of(node), value_of(node)
    if y is None or y.dtype not in DTYPES or y.device.type not in ("cpu", "cuda"):
        return None
    if name == "_convolve":
        return {"scale": None} | arguments(node, *_PARAMETERS) | {"dtype": y.dtype}
    if name not in _CONVOLUTIONS:
        return None
    transposed = _CONVOLUTIONS[name]
    rest = {"output_padding": 0, "groups": 1, "dilation": 1} if transposed else {"dilation": 1, "groups": 1}
    given = {"output_padding": 0} | arguments(node, "input", "weight", bias=None, stride=1, padding=0, **rest)
    x, w = value_of(given["input"]), value_of(given["weight"])
    geometry = Geometry(transposed, *[given[field] for field in Geometry._fields[1:]])
    if x is None or w is None or not is_constant(geometry) or same_shape([w.numel()], [0]):
        return None
    tensors = {"x": given["input"], "w": given["weight"], "bias": given["bias"], "residual": None, "scale": None}
    return tensors | arguments_for(Recipe(geometry), w.shape[2:], y.dtype)


def _replace(node: fx.Node, given: dict[str, Any]) -> fx.Node | None:
    """Gives the new node, unless it is one that cannot take its neighbours."""
    graph, y = node.graph, node.meta["example_value"]
    batched = y.dim() == len(given["stride"]) + 2
    with graph.inserting_before(node):
        if not batched:
            given["x"] = graph.call_function(torch.unsqueeze, (given["x"], 0))
        layer = graph.call_function(CONVOLVE_SCALED, (), given | ({} if batched else {"channels_last": False}))
        result = layer if batched else graph.call_function(torch.squeeze, (layer, 0))
    result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    if (w := value_of(given["w"])) is not None and batched:
        layer.meta["tilefold_weights"] = w.shape, w.dtype
        return layer
    return None


def _activation(node: fx.Node) -> tuple[Any, ...] | None:
    name = plain_name(node)
    if name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish"):
        return (name,)
    if name == "gelu":
        return (name,) if arguments(node, "input", approximate="none")["approximate"] == "none" else None
    if name == "leaky_relu":
        found = name, arguments(node, "input", negative_slope=0.01)["negative_slope"]
    elif name == "hardtanh":
        given = arguments(node, "input", min_val=-1.0, max_val=1.0)
        bounds = given["min_val"], given["max_val"]
        return ("relu6",) if bounds == (0, 6) else ("clamp", *bounds) if is_constant(bounds) else None
    else:
        return None
    return found if is_constant(found) else None


def _other_operand(layer: fx.Node, node: fx.Node) -> Any:
    """Of a sum, a product or a quotient whose result may be the layer's. Otherwise None."""
    if len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return None
    if node.args[0] is layer:
        return node.args[1]
    return None if is_in_place(node) or plain_name(node) == "div" else node.args[0]


def _is_per_channel(operand: Any, y: torch.Tensor) -> bool:
    value, shape = value_of(operand), [1, y.shape[1], *[1] * (y.dim() - 2)]
    return value is not None and value.is_floating_point() and same_shape(value.shape, shape[value.dim() < y.dim() :])


def _hint(size: Any) -> int:
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _is_trained(layer: fx.Node) -> bool:
    """Whether autograd follows the layer, or the one call that uses it."""
    return next(iter(layer.users)).meta["example_value"].requires_grad


def _affine(layer: fx.Node, scale: fx.Node | None, shift: fx.Node | None) -> Changes:
    call, given = layer.graph.call_function, layer.kwargs
    bias = shift if given["bias"] is None else call(operators.multiply_add, (given["bias"], scale, shift))
    if scale is None:
        return {"bias": bias}
    if not _is_trained(layer):
        product = scale if given["scale"] is None else call(operators.multiply_add, (given["scale"], scale, None))
        return {"bias": bias, "scale": product}
    return {"bias": bias, "w": call(operators.scale_outputs, (given["w"], scale, given["transposed"], given["groups"]))}


def _epilogue(layer: fx.Node, node: fx.Node) -> Callable[[], Changes] | None:
    """What makes the layer's new arguments, if it can do the work of this node, its only user."""
    given, name, y, call = layer.kwargs, plain_name(node), node.meta["example_value"], layer.graph.call_function
    if given["activation"]:
        return None
    if activation := _activation(node):
        if y.requires_grad and may_change_after(node, node):  # the backward pass would read the output
            return None
        return lambda: {"activation": activation[0], "parameters": [float(each) for each in activation[1:]]}
    other: Any = _other_operand(layer, node) if name in ("add", "mul", "div") else None
    if name in ("mul", "div") and type(other) in (int, float) and 1e-30 < abs(other) < 1e30:
        scale = given["output_scale"] * (other if name == "mul" else 1 / other)
        return (lambda: {"output_scale": scale}) if 1e-30 < abs(scale) < 1e30 else None
    if given["output_scale"] != 1:
        return None
    if name == "add" and _is_per_channel(other, y):
        return lambda: _affine(layer, None, call(operators.per_channel, (other,)))
    if given["residual"] is not None:
        return None
    if name == "add" and (value := value_of(other)) is not None:
        fits = value.dtype == y.dtype and same_shape(value.shape, y.shape)
        return (lambda: {"residual": other}) if fits else None
    # In inference a factor multiplies the sums. In training it goes into the weights, on every call: that pays only if
    # they are the smaller tensor, and is safe only if they are not rounded a second time or to float16's narrow range.
    if y.requires_grad:
        shape, dtype = layer.meta["tilefold_weights"]
        if _hint(shape.numel()) > _hint(y.numel()) or dtype is not torch.float32 or y.dtype is torch.float16:
            return None
    if name == "mul" and _is_per_channel(other, y):
        return lambda: _affine(layer, call(operators.per_channel, (other,)), None)
    if name == "batch_norm" and node.target is torch.nn.functional.batch_norm and first_argument(node) is layer:
        names = ("running_mean", "running_var")
        norm = arguments(node, "input", *names, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5)
        if norm["training"] is False:

            def fold() -> Changes:
                pair = call(operators.norm_as_affine, tuple(norm[key] for key in (*names, "weight", "bias", "eps")))
                return _affine(layer, call(operator.getitem, (pair, 0)), call(operator.getitem, (pair, 1)))

            return fold
    return None


def _take_follower(layer: fx.Node) -> bool:
    node = next(iter(layer.users)) if len(layer.users) == 1 else None
    before, after = value_of(layer), value_of(node)
    if node is None or before is None or after is None or not is_known(node):
        return False
    if before.dtype != after.dtype or not same_shape(before.shape, after.shape) or mode_may_change(layer, node):
        return False
    changes = _epilogue(layer, node)
    if changes is None or any(may_change_after(each, layer, node) for each in layer.all_input_nodes):
        return False
    with layer.graph.inserting_before(node):
        layer.kwargs = dict(layer.kwargs) | (changes() or {})
    node.prepend(layer)
    layer.meta["example_value"] = after
    node.replace_all_uses_with(layer)
    layer.graph.erase_node(node)
    return True


def _padding(layer: fx.Node, node: fx.Node) -> Changes:
    given, pad = layer.kwargs, arguments(node, "input", "pad", mode="constant", value=None)
    sides, rank = pad["pad"], len(given["stride"])
    if given["transposed"] or pad["mode"] != "constant" or pad["value"] not in (None, 0) or not is_constant(sides):
        return None
    if len(sides) > 2 * rank or min(sides, default=0) < 0:
        return None
    sides = [*sides, *[0] * (2 * rank - len(sides))]  # from the last axis
    return {
        key: [own + more for own, more in zip(given[key], sides[side::2][::-1], strict=True)]
        for side, key in enumerate(("padding", "padding_end"))
    }


def _upsampling(layer: fx.Node, node: fx.Node) -> Changes:
    given, resize = layer.kwargs, arguments(node, "input", size=None, scale_factor=None, mode="nearest")
    kernel = list(layer.meta["tilefold_weights"][0][2:])
    if resize["mode"] not in ("nearest", "nearest-exact") or given["transposed"]:
        return None
    if {*given["stride"], *given["dilation"]} != {1} or not all(type(each) is int for each in kernel):
        return None
    small, large = resize["input"].meta["example_value"].shape[2:], node.meta["example_value"].shape[2:]
    factors = [_hint(after) // max(_hint(before), 1) for before, after in zip(small, large, strict=True)]
    if (scales := resize["scale_factor"]) is None:
        whole = same_shape(large, [extent * factor for extent, factor in zip(small, factors, strict=True)])
    else:
        whole = factors == (list(scales) if isinstance(scales, (list, tuple)) else [scales] * len(factors))
    cuts = {
        key: [extent - 1 - pad for extent, pad in zip(kernel, given[key], strict=True)]
        for key in ("padding", "padding_end")
    }
    if not whole or max(factors) > _LARGEST_UPSAMPLING or min(map(min, cuts.values())) < 0:
        return None
    taps = layer.graph.call_function(operators.upsampling_taps, (given["w"], factors, given["groups"]))
    return {"w": taps, "transposed": True, "stride": factors} | cuts


def _input_activation(layer: fx.Node, node: fx.Node) -> Changes:
    """Only where Inductor would need a pass of its own for it, and no weight gradient needs its result."""
    activation, source = _activation(node), first_argument(node)
    if not activation or layer.kwargs["input_activation"] or layer.meta["example_value"].requires_grad:
        return None
    stored = source.op == "placeholder" or source.target is CONVOLVE_SCALED
    if not stored or not all(user.target is CONVOLVE_SCALED and user.kwargs["x"] is node for user in node.users):
        return None
    return {"input_activation": activation[0], "input_parameters": [float(each) for each in activation[1:]]}


_PROLOGUES = {"pad": _padding, "interpolate": _upsampling, "relu": _input_activation, "leaky_relu": _input_activation}


def _take_leader(layer: fx.Node) -> bool:
    node = layer.kwargs["x"]
    prologue = _PROLOGUES.get(name_of(node))
    if prologue is None or not is_known(node) or is_in_place(node) or mode_may_change(node, layer):
        return False
    source = first_argument(node)
    end = None if layer.meta["example_value"].requires_grad else layer  # the backward pass reads the source too
    if value_of(source) is None or may_change_after(source, node, end) or may_change_after(node, node, layer):
        return False
    with layer.graph.inserting_before(layer):
        changes = prologue(layer, node)
    if changes is None:
        return False
    layer.kwargs = dict(layer.kwargs) | changes | {"x": source}
    if not node.users:
        layer.graph.erase_node(node)
    return True


def _drop_idle_dropout(graph: fx.Graph) -> None:
    """Dropout that drops nothing stands between many a layer and its activation."""
    for node in list(graph.nodes):
        if name_of(node).startswith("dropout") and getattr(node.target, "__module__", "") == "torch.nn.functional":
            given = arguments(node, "input", p=0.5, training=True)
            source, idle = given["input"], given["p"] == 0 or given["training"] is False
            if idle and source.op != "placeholder" and len(source.users) == 1 and aliases(source)[0] is source:
                source.meta["example_value"] = node.meta["example_value"]  # Dynamo has taken it for a copy
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def fuse(graph: fx.Graph) -> None:
    _drop_idle_dropout(graph)
    replaced = [_replace(node, given) for node in list(graph.nodes) if (given := _convolution(node))]
    layers = [layer for layer in replaced if layer is not None]
    for layer in layers:
        while _take_follower(layer):
            pass
    for layer in layers:
        while _take_leader(layer):
            pass
