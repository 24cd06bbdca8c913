"""What can be known of a node of Dynamo's graph.

Dynamo records calls as the model makes them, so they may alias and change their arguments. Each node has a fake tensor
for its value, and values that share memory share a storage. A call that is not known here is assumed to depend on its
arguments' strides and to change their values.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_OPERATORS = {"truediv": "div", "itruediv": "div_", "iadd": "add_", "isub": "sub_", "imul": "mul_"}
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")
_NAMESPACES = ("torch._ops.aten", "torch._ops.tilefold")

# Calls that give the same values, and share memory in the same way, whatever their arguments' strides.
_VIEWS = """
    getitem chunk split unbind narrow select permute transpose movedim unsqueeze squeeze expand expand_as detach
    to type type_as float half bfloat16 contiguous size dim numel
"""
_FRESH = """
    conv{0}d conv_transpose{0}d max_pool{0}d avg_pool{0}d adaptive_max_pool{0}d adaptive_avg_pool{0}d dropout{0}d
    batch_norm instance_norm group_norm layer_norm normalize interpolate pad cat concat concatenate stack linear
    pixel_shuffle pixel_unshuffle mean sum var std var_mean amax amin softmax log_softmax glu prelu dropout
    relu6 leaky_relu hardtanh hardswish hardsigmoid elu selu gelu silu mish softplus
    _convolve _carafe _combine _norm_as_affine _scale_outputs _upsampling_taps
"""
_KNOWN = {name.format(rank) for name in (_VIEWS + _FRESH).split() for rank in (1, 2, 3)}


def name_of(node: Any) -> str:
    """PyTorch's name for the call, however it is spelled, or "" if it is not PyTorch's or tilefold's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.op == "call_method":
        return node.target
    if getattr(node.target, "__module__", None) not in _MODULES + _NAMESPACES:
        return ""
    name = node.target.__name__.partition(".")[0]
    return _OPERATORS.get(name, name)


def plain_name(node: Any) -> str:
    """The same for a call and its in-place form."""
    return name_of(node).removesuffix("_")


def arguments(node: fx.Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """By name. `names` and then `defaults` give the order of the positional ones."""
    return defaults | dict(zip((*names, *defaults), node.args, strict=False)) | dict(node.kwargs)


def first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def is_constant(value: Any) -> bool:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return not found


@functools.cache
def _has_tag(name: str, tag: Any) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(tag in getattr(packet, overload).tags for overload in overloads)


def value_of(node: Any) -> Tensor | None:
    """The node's fake tensor, if it is an ordinary one and still has the shape that the node gave it."""
    value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    ordinary = type(value) is torch._subclasses.FakeTensor and value.layout is torch.strided
    if not ordinary or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return None
    return None if node.meta.get("tilefold_reshaped") else value


def storage_of(node: Any) -> int | None:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value.untyped_storage()._cdata if isinstance(value, Tensor) and torch._C._has_storage(value) else None


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def hint(size: Any) -> int:
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_known(node: fx.Node) -> bool:
    name = plain_name(node)
    if "out" in node.kwargs or (name == "to" and "memory_format" in node.kwargs):
        return False
    if any(each.meta.get("tilefold_reshaped") for each in (node, *node.all_input_nodes)):
        return False
    return name in _KNOWN or _has_tag(name, torch.Tag.pointwise)


def is_in_place(node: fx.Node) -> bool:
    """Of a known call."""
    if name_of(node).endswith("_"):
        return True
    if inspect.isfunction(node.target):
        return bool(arguments(node, *inspect.signature(node.target).parameters).get("inplace"))
    return False


def aliases(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values share this one's memory, itself too, in the graph's order."""
    storage = storage_of(node)
    return [node] if storage is None else [each for each in node.graph.nodes if storage_of(each) == storage]


def may_change_after(node: fx.Node, start: fx.Node, end: fx.Node | None = None) -> bool:
    """Whether a call after `start`, and before `end` if that is given, may write to the node's memory."""
    shared = aliases(node)
    for user in {user for each in shared for user in each.users}:
        between = user.op != "output" and start < user and (end is None or user < end)
        if between and (not is_known(user) or (is_in_place(user) and first_argument(user) in shared)):
            return True
    return False


def mode_may_change(start: fx.Node, end: fx.Node) -> bool:
    """Calls with no value are those that switch autograd, autocast or the stream."""
    node = start.next
    while node is not end:
        if node.op == "call_function" and node.meta.get("example_value") is None and not is_known(node):
            return True
        node = node.next
    return False


def drop_answered_questions(graph: fx.Graph) -> None:
    """Dynamo leaves a node, which nothing uses, for some of the questions that it has answered itself."""
    for node in list(graph.nodes):
        if not node.users and node.target in (getattr, torch._C._are_functorch_transforms_active):
            graph.erase_node(node)


def follow_in_place_calls(graph: fx.Graph) -> None:
    """Makes the later users of a tensor that a call has changed use that call's result, which is the same tensor.

    Also marks the values whose shape is changed in place, as by `squeeze_`: their fake tensors show only the last one.
    """
    for node in graph.nodes:
        if _has_tag(name_of(node), torch.Tag.inplace_view):
            for each in aliases(first_argument(node)):
                each.meta["tilefold_reshaped"] = True
    for node in graph.nodes:
        changed: Any = first_argument(node) if name_of(node) else None
        if value_of(changed) is not None and changed.op != "placeholder" and is_known(node) and is_in_place(node):
            changed.replace_all_uses_with(node, lambda user, node=node: node < user)
