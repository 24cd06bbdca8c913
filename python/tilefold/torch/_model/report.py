"""`report`. All is measured on two copies of the model, of which one is converted."""

import copy
import dataclasses
import functools
import inspect
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import _core
from ..._core import Plan
from ..._frameworks.torch import TORCH
from .._modules.fused import Fused, is_recorded
from .._modules.layers import Layer
from .._ops import outrun
from .._ops.casts import autocast, autocast_dtype
from .._ops.kernels import options_for
from .._ops.recipe import Recipe
from . import watch
from .convert import convert, convolutions_of, is_taken_by_graphs, recorded_in, revert
from .findings import MARGIN, LayerReport, ModelReport, Report, is_slower

_ROUNDS = 3
_LAYER_ROUND_SECONDS, _MODEL_ROUND_SECONDS = 0.004, 0.05
_NOT_CALLED = "the model did not call it"

Call = Callable[[], Any]


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """deepcopy refuses a tensor that autograd has made, such as the weight of `torch.nn.utils.weight_norm`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return _leaf(args[0])
        return function(*args, **kwargs or {})


def _floats(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_floating_point()]


def _error(ours: Any, theirs: Any) -> float | None:
    """The norm of the difference, relative to that of PyTorch's values."""
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(_floats(ours), _floats(theirs), strict=False)]
    if not pairs or any(a.shape != b.shape for a, b in pairs):
        return None
    difference = math.hypot(*[float((a - b).norm()) for a, b in pairs])
    return difference / (math.hypot(*[float(b.norm()) for _, b in pairs]) or 1)


class _Bench:
    def __init__(self, device: torch.device, method: str, inputs: tuple[Any, Any]) -> None:
        self.device, self.method, self.inputs = device, method, inputs

    def bind(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Call:
        """A call on copies of the arguments. It gives the outputs, and then the gradients if those are measured."""
        args, kwargs = tree_map_only(Tensor, _leaf, (args, kwargs))
        sources = [each for each in (*_floats((args, kwargs)), *module.parameters()) if each.requires_grad]

        def call() -> Any:
            y = function(*args, **kwargs)
            outputs = [each for each in _floats(y) if each.requires_grad]
            if not (outputs and sources):
                return y
            # The older weight norm is recorded before a layer's `forward`, so that part of the graph is used again.
            return y, torch.autograd.grad(
                outputs, sources, [each.detach() for each in outputs], True, allow_unused=True
            )

        return call

    def timed(self, call: Call, count: int = 1) -> tuple[float, Any]:
        def now() -> float:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return time.perf_counter()

        start = now()
        for _ in range(count - 1):
            call()
        result = call()
        return (now() - start) / count, result

    def seconds(self, call: Call, round_seconds: float) -> float:
        count = math.ceil(round_seconds / self.timed(call)[0])
        return min(self.timed(call, count)[0] for _ in range(_ROUNDS))

    def of_model(self, model: nn.Module) -> Call:
        return self.bind(model, getattr(model, self.method), *self.inputs)

    def whole(self, model: nn.Module) -> tuple[ModelReport, Any]:
        first, values = self.timed(self.of_model(model))
        values = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)
        call = self.of_model(model)
        seconds = self.seconds(call, _MODEL_ROUND_SECONDS)
        return ModelReport(seconds, first, watch.peak_bytes(call, self.device)), values

    def visit(self, model: nn.Module, names: list[str], visitor: Callable[..., None]) -> None:
        """Calls the model, and `visitor` with the name, the layer and the arguments of each call of these layers."""
        with ExitStack() as hooks:
            for name in names:
                layer = model.get_submodule(name)
                if not isinstance(layer, torch.jit.ScriptModule):
                    hook = functools.partial(lambda name, *call: visitor(name, *call[:3]), name)
                    hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            args, kwargs = tree_map_only(Tensor, _leaf, self.inputs)
            getattr(model, self.method)(*args, **kwargs)


def _plan(layer: Any, call: Call) -> Plan | None:
    """Found by listening in on the layer, since a subclass may pad the input first."""
    heard, prepare = [], layer._tilefold_prepare
    layer._tilefold_prepare = lambda *args: heard.append(prepare(*args)) or heard[-1]  # type: ignore[func-returns-value]
    settings = layer._tilefold
    shortcut, settings.shortcut = settings.shortcut, SimpleNamespace(call=lambda *args: None)
    call()
    del layer._tilefold_prepare
    settings.shortcut = shortcut
    if not heard:
        return None
    x, geometry = heard[0]
    x, w = x.as_subclass(Tensor), layer.weight
    x = autocast(x if x.dim() == w.dim() else x.unsqueeze(0), autocast_dtype(x))
    options = options_for(Recipe(geometry, None, settings.channels_last), x, w)
    return _core.plan(options, TORCH, x, w, None, None, None, not settings.kept.packed.bytes)


def _packed_bytes(model: nn.Module) -> int:
    kept = {each._tilefold.kept for each in model.modules() if isinstance(each, Layer)}
    kept.update(*(each._tilefold.kept.values() for each in model.modules() if isinstance(each, Fused)))
    return sum(each.packed.bytes for each in kept)


def _layers(bench: _Bench, theirs: nn.Module, ours: nn.Module) -> tuple[LayerReport, ...]:
    """Each one alone, so `ours` is converted layer by layer."""
    reasons = {name: reason for name, _, reason in convolutions_of(theirs)}
    seconds: tuple[dict[str, float], dict[str, float]] = ({}, {})
    errors: dict[str, list[float]] = {name: [] for name in reasons}
    algorithms: dict[str, set[str]] = {name: set() for name in reasons}

    def measure(converted: bool, name: str, layer: Any, args: Any, kwargs: Any) -> None:
        call = bench.bind(layer, layer.forward, args, kwargs)
        if converted:
            twin = theirs.get_submodule(name)
            errors[name].append(_error(call(), bench.bind(twin, twin.forward, args, kwargs)()) or 0.0)
            if any(outrun.outruns_layer(layer, x, layer.weight) for x in _floats((args, kwargs))[:1]):
                reasons[name] = outrun.REASON
            elif plan := _plan(layer, call):
                algorithms[name].add(plan.algorithm)
        seconds[converted][name] = seconds[converted].get(name, 0) + bench.seconds(call, _LAYER_ROUND_SECONDS)

    bench.visit(theirs, list(reasons), functools.partial(measure, False))
    bench.visit(ours, [name for name in reasons if not reasons[name]], functools.partial(measure, True))
    return tuple(
        LayerReport(
            name,
            seconds[False].get(name),
            seconds[True].get(name),
            max(errors[name], key=lambda error: (math.isnan(error), error), default=None),
            ", ".join(sorted(algorithms[name])) or ("PyTorch's" if name in seconds[True] else ""),
            reason or ("" if name in seconds[True] else _NOT_CALLED),
        )
        for name, reason in reasons.items()
    )


def _in_graphs(layer: LayerReport, model: nn.Module, recorded: set[nn.Module]) -> LayerReport:
    """A graph takes the convolution that a layer does in its own code, which cannot be timed alone."""
    if not is_taken_by_graphs(model.get_submodule(layer.name), layer.reason, recorded):
        return layer
    called = layer.pytorch_seconds is not None
    return dataclasses.replace(layer, algorithm="in a graph" * called, reason="" if called else _NOT_CALLED)


def _worth_handing_back(found: Report, seconds_with: Callable[[tuple[str, ...]], float]) -> tuple[str, ...]:
    """Tries the 1, 2, 4 and so on layers that lose most. Each breaks a graph, which may cost more than it saves."""
    losses = {each.name: (each.seconds or 0) - (each.pytorch_seconds or 0) for each in found.layers if is_slower(each)}
    names = sorted(losses, key=lambda name: -losses[name])
    trials = [tuple(names[: 2**i]) for i in range((len(names) - 1).bit_length() + 1)]
    trials = [each for each in trials if sum(losses[name] for name in each) > (MARGIN - 1) * found.tilefold.seconds]
    if not trials:
        return ()
    return min([(seconds_with(()) / MARGIN, ()), *((seconds_with(each), each) for each in trials)])[1]


def _module_and_method(model: Any) -> tuple[nn.Module, str]:
    """A decorator may hide a method's name, so it is looked for."""
    if isinstance(model, nn.Module):
        return model, "__call__"
    if inspect.ismethod(model) and isinstance(module := model.__self__, nn.Module):
        for home in (module, *type(module).__mro__):
            for name, value in vars(home).items():
                if value is model.__func__ or value is model:
                    return module, name
    raise TypeError(f"model is of type {type(model).__name__}, but must be a torch.nn.Module or one of its methods")


def report(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    fuse: bool = True,
    precision: str | None = None,
    frozen: bool = False,
    memory_format: torch.memory_format | None = None,
    backward: bool = False,
    **keywords: Any,
) -> Report:
    """Prints what `convert` would do for `model(*inputs, **keywords)`, and returns it for `convert`.

    It shows each layer alone, the whole model, what was fused, what broke a graph, and where the time goes. The model,
    the inputs and the random generators are left as they were.

    Args:
        model: a module, or a bound method of one, such as `vae.decode`.
        fuse, precision, frozen, memory_format: as for `convert`. With a precision it also shows the time and the error
            without it.
        backward: measures the forward and the backward pass together.
    """
    module, method = _module_and_method(model)
    if not isinstance(backward, bool):
        raise TypeError(f"backward is {backward!r}, but must be True or False")
    devices = [tensor.device for tensor in (*_floats((inputs, keywords)), *module.parameters())]
    device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
    with _CopyingResults():
        theirs, ours = revert(copy.deepcopy(module)), copy.deepcopy(module)
    bench = _Bench(device, method, (inputs, keywords))

    def converted(fuse: bool = fuse, precision: str | None = precision, report: Report | None = None) -> nn.Module:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "tilefold leaves")  # the table says so
            return convert(
                ours, fuse=fuse, precision=precision, frozen=frozen, memory_format=memory_format, report=report
            )

    def seconds_with(names: tuple[str, ...]) -> float:
        trial = converted(report=dataclasses.replace(found, handed_back=names))
        return bench.seconds(bench.of_model(trial), _MODEL_ROUND_SECONDS)

    converted()
    with torch.set_grad_enabled(backward):
        with _keeping_random_state(device):  # each time, so that both copies draw the same numbers
            before, expected = bench.whole(theirs)
        with _keeping_random_state(device):
            after, values = bench.whole(ours)
            call = bench.of_model(ours)
            watched = [watch.watch(call, bench.timed) for _ in range(_ROUNDS)]
            graphs, outside, breaks = min(watched, key=lambda each: each[1] + sum(graph.seconds for graph in each[0]))
            costs = watch.costs(call, device)
            recorded = recorded_in(each for each in ours.modules() if graphs and is_recorded(each))
            after = dataclasses.replace(after, peak_bytes=after.peak_bytes + _packed_bytes(ours))
            layers = tuple(_in_graphs(each, ours, recorded) for each in _layers(bench, theirs, converted(False, None)))
            found = Report(layers, before, after, _error(values, expected), graphs, outside, breaks, costs)
            if graphs:
                found = dataclasses.replace(found, handed_back=_worth_handing_back(found, seconds_with))
        if precision is not None:
            with _keeping_random_state(device):
                plain, values = bench.whole(converted(precision=None))
            found = dataclasses.replace(found, plain_seconds=plain.seconds, plain_error=_error(values, expected))
    print(found)
    return found
