"""Keeps tensors channels-last between layers, where the model cannot tell.

A tensor is free to change its layout if all that uses its memory is known not to depend on strides. One that meets
`view`, an unknown call or the graph's output gets the strides that it has in eager mode, from the call that makes it.
So everything that can see strides or shared memory sees what it would have seen.
"""

from typing import Any

import torch
from torch import fx

from .._ops.composite import CONVOLVE_SCALED
from . import operators
from .nodes import arguments, first_argument, is_constant, is_known, name_of, same_shape, storage_of, value_of


def _replace(node: fx.Node, target: Any, args: tuple[Any, ...], **kwargs: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, kwargs


def _normalize(node: fx.Node, y: torch.Tensor) -> None:
    if node.target is torch.nn.functional.group_norm:
        given = arguments(node, "input", "num_groups", weight=None, bias=None, eps=1e-5)
        groups = given["num_groups"]
    else:
        statistics = {"running_mean": None, "running_var": None}
        given = arguments(
            node, "input", **statistics, weight=None, bias=None, use_input_stats=True, momentum=0, eps=1e-5
        )
        groups = y.shape[1] if all(given[key] is None for key in statistics) else None
    suits = y.dim() > 2 and y.dtype is not torch.float64 and not same_shape([y.numel()], [0])
    if suits and type(groups) is int and is_constant(given["eps"]):
        _replace(
            node, operators.normalize, (given["input"], given["weight"], given["bias"], groups, given["eps"], y.dtype)
        )


def _restore(node: fx.Node, y: torch.Tensor) -> None:
    order = list(y.dim_order())
    if node.target is CONVOLVE_SCALED and (y.is_contiguous() or y.movedim(1, -1).is_contiguous()):
        node.update_kwarg("channels_last", not y.is_contiguous())
        return
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(operators.arrange, (node, order))
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def keep_channels_last(graph: fx.Graph) -> None:
    sharing: dict[Any, list[fx.Node]] = {}  # by storage, in the graph's order
    for node in graph.nodes:
        sharing.setdefault(storage_of(node) or node, []).append(node)
    bound = {key for key, nodes in sharing.items() if not all(is_known(user) for node in nodes for user in node.users)}

    moved: set[fx.Node] = set()  # those whose strides may not be eager mode's
    for node in list(graph.nodes):
        key, y = storage_of(node) or node, value_of(node)
        maker = sharing[key][0]
        if maker is not node:
            if maker in moved and name_of(node) == "contiguous":  # it did nothing in eager mode
                node.replace_all_uses_with(first_argument(node))
                graph.erase_node(node)
            elif maker in moved:
                moved.add(node)
            continue
        if "tilefold_weights" in node.meta:
            node.update_kwarg("channels_last", True)
        elif moved.isdisjoint(node.all_input_nodes) or name_of(node) in ("size", "dim", "numel"):
            continue
        elif y is not None and name_of(node) == "contiguous":  # it copied in eager mode
            _replace(node, torch.clone, (first_argument(node),))
        elif y is not None and node.target in (torch.nn.functional.group_norm, torch.nn.functional.instance_norm):
            _normalize(node, y)
        if key in bound and y is not None:
            _restore(node, y)
        else:
            moved.add(node)
