"""Replaces each convolution by tilefold's operator, and moves its neighbours into it.

The library's fusion rules say which calls a layer takes. This file finds the calls that may move at all, given aliases
and autograd, and rewrites the graph: a layer moves down to the last call that it took, and the calls that led to it
stay if they have other users.
"""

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
    hint,
    is_constant,
    is_in_place,
    is_known,
    may_change_after,
    mode_may_change,
    name_of,
    same_shape,
    value_of,
)
from .sketch import Sketch, activation_of, may_follow, may_lead

_CONVOLUTIONS = {f"conv{kind}{rank}d": bool(kind) for kind in ("", "_transpose") for rank in (1, 2, 3)}
_PARAMETERS = [argument.name for argument in CONVOLVE_SCALED._schema.arguments]
_MOST_NEIGHBOURS = 12  # on one side of a layer, which bounds the time to compile


def _convolution(node: fx.Node) -> dict[str, Any] | None:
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


def _followers(layer: fx.Node) -> list[fx.Node]:
    """The calls after the layer, each the only user of the one before, to whose place the layer could move."""
    found: list[fx.Node] = []
    last, y, read = layer, layer.meta["example_value"], list(layer.all_input_nodes)
    while len(last.users) == 1 and len(found) < _MOST_NEIGHBOURS:
        node = next(iter(last.users))
        after = value_of(node)
        if after is None or not (may_follow(node) and is_known(node)):
            break
        if after.dtype != y.dtype or not same_shape(after.shape, y.shape):
            break
        if mode_may_change(last, node) or any(may_change_after(each, last, node) for each in read):
            break
        if after.requires_grad and activation_of(node) and may_change_after(node, node):
            break  # the backward pass would read the output
        read += [each for each in node.all_input_nodes if each is not last]
        found.append(last := node)
    return found


def _may_scale_weights(layer: fx.Node, y: torch.Tensor) -> bool:
    """In inference a factor multiplies the sums. In training it goes into the weights, on every call: that pays only if
    they are the smaller tensor, and is safe only if they are not rounded a second time or to float16's narrow range."""
    shape, dtype = layer.meta["tilefold_weights"]
    return hint(shape.numel()) <= hint(y.numel()) and dtype is torch.float32 and y.dtype is not torch.float16


def _activation(nodes: list[fx.Node], prefix: str = "") -> dict[str, Any]:
    found = next(filter(None, map(activation_of, nodes)), None)
    return {f"{prefix}activation": found[0], f"{prefix}parameters": list(found[1:])} if found else {}


def _take_followers(layer: fx.Node, nodes: list[fx.Node]) -> bool:
    sketch, given, y = Sketch(layer), layer.kwargs, nodes[-1].meta["example_value"]
    block = sketch.ask_after(nodes)
    if block is None or any(each is not None and sketch.is_number(each) for each in (block.bias, block.scale)):
        return False
    scales_weights = block.scale is not None and y.requires_grad
    if scales_weights and not _may_scale_weights(layer, y):
        return False
    with layer.graph.inserting_before(nodes[-1]):
        changes = {key: sketch.emit(getattr(block, key)) for key in ("bias", "scale", "residual")}
        if scales_weights:
            factors = changes.pop("scale"), given["transposed"], given["groups"]
            changes["w"] = layer.graph.call_function(operators.scale_outputs, (given["w"], *factors))
    nodes[-1].prepend(layer)
    layer.kwargs = dict(given) | changes | _activation(nodes) | {"output_scale": block.output_scale}
    layer.meta["example_value"] = y
    nodes[-1].replace_all_uses_with(layer)
    for node in reversed(nodes):
        layer.graph.erase_node(node)
    return True


def _leaders(layer: fx.Node) -> list[fx.Node]:
    """The calls before the layer, nearest first, whose input the layer could read in place of their result."""
    found: list[fx.Node] = []
    node, trained = layer.kwargs["x"], layer.meta["example_value"].requires_grad
    while may_lead(node) and is_known(node) and len(found) < _MOST_NEIGHBOURS:
        source = first_argument(node)
        if value_of(source) is None or value_of(node) is None or is_in_place(node) or mode_may_change(node, layer):
            break
        if trained and activation_of(node):  # the weight gradient needs its result
            break
        # The backward pass reads the source too.
        if may_change_after(source, node, None if trained else layer) or may_change_after(node, node, layer):
            break
        found.append(node)
        node = source
    return found


def _only_leads_to_layers(node: fx.Node) -> bool:
    def convolves(user: fx.Node) -> bool:
        if user.target is CONVOLVE_SCALED:
            return user.kwargs["x"] is node
        return name_of(user) in ("pad", "interpolate") and _only_leads_to_layers(user)

    return all(map(convolves, node.users))


def _take_leaders(layer: fx.Node, nodes: list[fx.Node]) -> bool:
    given, source = layer.kwargs, first_argument(nodes[-1])
    stored = source.op == "placeholder" or source.target is CONVOLVE_SCALED
    block = Sketch(layer).ask_before(nodes, stored, {node for node in nodes if not _only_leads_to_layers(node)})
    if block is None:
        return False
    changes: dict[str, Any] = {key: list(getattr(block, key)) or given[key] for key in ("padding", "padding_end")}
    if max(factors := list(block.upsample), default=1) > 1:  # as a transposed layer, which has a backward pass
        kernel = layer.meta["tilefold_weights"][0][2:]
        if not all(type(each) is int for each in kernel):
            return False
        for key, sides in changes.items():
            changes[key] = [extent - 1 - side for extent, side in zip(kernel, sides, strict=True)]
        if min(map(min, changes.values())) < 0:
            return False
        with layer.graph.inserting_before(layer):
            taps = layer.graph.call_function(operators.upsampling_taps, (given["w"], factors, given["groups"]))
        changes |= {"w": taps, "transposed": True, "stride": factors}
    layer.kwargs = dict(given) | changes | _activation(nodes, "input_") | {"x": source}
    for node in nodes:
        if not node.users:
            layer.graph.erase_node(node)
    return True


def _take_most(take: Callable[[fx.Node, list[fx.Node]], bool], layer: fx.Node, nodes: list[fx.Node]) -> None:
    while nodes and not take(layer, nodes):
        nodes.pop()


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
        given = layer.kwargs
        if not (given["activation"] or given["residual"] or given["scale"]) and given["output_scale"] == 1:
            _take_most(_take_followers, layer, _followers(layer))
    for layer in layers:
        if not layer.kwargs["input_activation"]:
            _take_most(_take_leaders, layer, _leaders(layer))
