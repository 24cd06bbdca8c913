"""`torch.compile(model, backend="tilefold")`: rewrites the graph that Dynamo has traced, and hands it to Inductor.

The rewriting comes before AOTAutograd, so the backward graph follows from it. Importing PyTorch's compiler takes
seconds, so that waits until the back end is used.
"""

import importlib.metadata
import uuid
from typing import Any

import torch
from torch import fx

_NAME = "tilefold"


def rewrite(module: fx.GraphModule) -> None:
    """In place, and in the graphs that it calls, such as a checkpoint's."""
    from . import fusion, layout, nodes

    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            nodes.drop_answered_questions(each.graph)
            nodes.follow_in_place_calls(each.graph)
            fusion.fuse(each.graph)
            layout.keep_channels_last(each.graph)
            each.recompile()


def _keep_packed(graph: fx.Graph) -> None:
    """Lets a layer pack once if Inductor has made constants of its weights."""
    operator = torch.ops.tilefold._forward
    for target in (operator.default, operator.scaled):
        for node in graph.find_nodes(op="call_function", target=target):
            if all(each is None or each.op == "get_attr" for each in (*node.args[1:3], *node.args[6:])):
                node.update_arg(5, uuid.uuid4().hex)


def backend(module: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
    from . import direct

    direct.register()
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    config = torch._inductor.config
    # As an option alone, freezing comes too late: Dynamo has already made inputs of the parameters.
    frozen = config.freezing and inductor.config.get("freezing", True) and not torch.is_grad_enabled()
    if frozen:
        theirs = inductor.config.get("post_grad_custom_post_pass", config.post_grad_custom_post_pass)
        passes = [_keep_packed] if theirs is None else [theirs, _keep_packed]
        inductor.config["post_grad_custom_post_pass"] = lambda graph: [each(graph) for each in passes]
    rewrite(module)
    return inductor(module, inputs)


def register() -> None:
    """For a package that is on the path but not installed. Otherwise Dynamo finds the entry point, and only once."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=_NAME):
        torch._dynamo.register_backend(backend, _NAME)
